"""Chat with SmolLM2-135M-Instruct, and see its tokens as they come.

    python examples/chat.py [--int4] ["MESSAGE" ...]

Without messages it reads them from standard input, one for each line. The first run downloads the model
(270 MB) from huggingface.co and exports it to ONNX, which needs the `export` extra and takes a minute or two.
With --int4 it runs at 4 bits, from a file by the model builder of onnxruntime-genai, in the `int4` extra.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import platformdirs
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import opdock as od
import opdock.onnx

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = platformdirs.user_cache_path("opdock-examples")
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
START, END = "<|im_start|>", "<|im_end|>"
CAPACITY = 4096


class Chat:
    """A conversation. The session keeps all of it, so each turn feeds the model only what is new."""

    def __init__(self, model: od.Model, tokenizer: Tokenizer) -> None:
        self._session = model.session(capacity=CAPACITY)
        self._input_names = model.inputs.keys()
        self._tokenizer = tokenizer
        tokenizer.encode_special_tokens = True  # a marker that someone types stays text
        self._start, self._end = tokenizer.token_to_id(START), tokenizer.token_to_id(END)
        self._unfed = self._turn("system", SYSTEM)

    def reply(self, message: str, most_tokens: int) -> Iterator[str]:
        """Yield the pieces of the model's answer, taking its likeliest token each time."""
        tokens = [*self._unfed, *self._turn("user", message), self._start, *self._encoded("assistant\n")]
        text = DecodeStream(skip_special_tokens=True)
        for _ in range(most_tokens):
            token = self._next_token(tokens)
            tokens = [] if token == self._end else [token]
            if not tokens:
                break
            yield text.step(self._tokenizer, token) or ""  # a character may take several tokens
        self._unfed = [*tokens, self._end, *self._encoded("\n")]

    def _next_token(self, tokens: list[int]) -> int:
        old, total = self._session.length, self._session.length + len(tokens)
        inputs = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(old, total)[None],
        }
        # Some models count the positions themselves.
        taken = {name: x for name, x in inputs.items() if name in self._input_names}
        return int(self._session.run(taken)["logits"][0, -1].argmax())

    def _turn(self, role: str, text: str) -> list[int]:
        return [self._start, *self._encoded(f"{role}\n{text}"), self._end, *self._encoded("\n")]

    def _encoded(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text).ids
        return tokens


def typed_messages() -> Iterator[str]:
    """Yield each line of standard input that is not blank, after a prompt if someone is typing."""
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line:
            yield line


def export(path: Path, is_int4: bool) -> None:
    """Write the model to an ONNX file, or end the program with the reason why that failed."""
    print(f"Exporting {REPOSITORY} to {path}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        command: list[str | Path] = [Path(__file__).with_name("export_decoder.py"), REPOSITORY, path]
        if is_int4:
            command = ["-m", "onnxruntime_genai.models.builder", "-m", REPOSITORY, "-p", "int4", "-e", "cpu"]
            command += [
                "-o",
                path.parent,
                "-c",
                scratch,
                "--extra_options",
                "hf_token=false",
                f"filename={path.name}",
            ]
        quiet = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
        if subprocess.run([sys.executable, *command], stdout=sys.stderr, env=quiet).returncode:
            extra = "int4" if is_int4 else "export"
            sys.exit(f"the export failed; it needs `pip install '.[{extra}]'` and a way to huggingface.co")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("messages", nargs="*")
    parser.add_argument("--int4", action="store_true", help="use weights of 4 bits")
    parser.add_argument("--model", type=Path, help="its ONNX file, which is written if missing")
    parser.add_argument("--tokens", type=int, default=256, help="the most tokens of an answer")
    options = parser.parse_args()
    path = options.model or CACHE / f"smollm2-135m-instruct{'-int4' if options.int4 else ''}" / "model.onnx"
    if not path.exists():
        export(path, options.int4)

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    with od.open(os.environ.get("OPDOCK_BACKEND") or "numba_fast", fallback="error") as device:
        chat = Chat(opdock.onnx.load(path, device), tokenizer)
        for message in options.messages or typed_messages():
            for piece in chat.reply(os.fsencode(message).decode(errors="replace"), options.tokens):
                print(piece, end="", flush=True)
            print()


if __name__ == "__main__":
    try:
        main()
    except od.Error as error:
        sys.exit(f"\n{error}")
    except KeyboardInterrupt:
        sys.exit(130)
