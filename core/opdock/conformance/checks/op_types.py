"""What `opdock_register_ops` adds."""

from opdock.conformance.cases import CASES
from opdock.conformance.trials import NotProvidedError, Trial, check, expect
from opdock.operators.operator import find_operator
from opdock.plugin import ArgumentError, CheckError, Implementation
from opdock.testing import check_operator


def _implementations(trial: Trial) -> list[Implementation]:
    if not trial.implementations:
        raise NotProvidedError("it registers no implementation")
    return trial.implementations


@check
def every_op_type_is_an_operators(trial: Trial) -> None:
    for implementation in _implementations(trial):
        try:
            definition = find_operator(implementation.op_type)._definition
        except ArgumentError as error:
            raise CheckError(f"it registers an implementation that no call can reach: {error}") from None
        names = [*implementation.formats, *implementation.attrs]
        unknown = [
            name for name in names if name not in (*definition.input_names, *definition.attribute_names)
        ]
        expect(
            not unknown,
            f"its implementation of {definition.op_type} names {unknown}, which the operator lacks",
        )


@check
def every_kernel_is_of_a_form_that_it_takes(trial: Trial) -> None:
    for implementation in _implementations(trial):
        for key, kernel in implementation.kernels.items():
            code = kernel.code()
            expect(
                trial.dev._context.binaries.resolver.takes(code),
                f"key {key} of {implementation.op_type} has the form {code.form!r}; "
                "add that to BackendInfo.kernel_forms",
            )


@check
def its_own_operators_match_their_formulas(trial: Trial) -> None:
    own = {each.op_type for each in _implementations(trial)} - {op.op_type for op in CASES} - {"TransData"}
    checked = 0
    for op_type in sorted(own):
        trial.announce(op_type)
        try:
            check_operator(
                find_operator(op_type),
                backends=[trial.options.backend],
                max_examples=trial.options.examples,
                seed=trial.options.seed,
            )
            checked += 1
        except ArgumentError:  # only its author knows which calls it takes
            continue
    if not checked:
        raise NotProvidedError("it defines no operator that takes float32 inputs of one shape")
