"""Every op type that may run on the host, by its name with its domain, as in "ai.onnx.ml.Scaler"."""

from opdock.onnx.fallback import (
    arithmetic,
    casts,
    convolutions,
    detection,
    ml,
    movement,
    pooling,
    quantised,
    random,
    recurrent,
    resizing,
    sampling,
    sequences,
    signal,
    strings,
    training,
    trees,
)
from opdock.onnx.fallback.forms import Fallback

FALLBACKS: dict[str, Fallback] = {
    **arithmetic.FALLBACKS,
    **casts.FALLBACKS,
    **convolutions.FALLBACKS,
    **detection.FALLBACKS,
    **ml.FALLBACKS,
    **movement.FALLBACKS,
    **pooling.FALLBACKS,
    **quantised.FALLBACKS,
    **random.FALLBACKS,
    **recurrent.FALLBACKS,
    **resizing.FALLBACKS,
    **sampling.FALLBACKS,
    **sequences.FALLBACKS,
    **signal.FALLBACKS,
    **strings.FALLBACKS,
    **training.FALLBACKS,
    **trees.FALLBACKS,
}
