"""Launches of the templates in kernels/attention.cu, around a generated formula."""

from amptutor.backends.cuda.formulas import Loop, indent, spell
from amptutor.backends.cuda.launches import C_TYPES, Address, Launch, divisor
from amptutor.backends.cuda.products import (
    UsesTensorCores,
    add_target,
    as_product,
    choose_engine,
    require_indexable,
)
from amptutor.formats.dtypes import float32
from amptutor.kernels.formulas import COMBINERS, identity
from amptutor.kernels.primitives import Formula, FusedAttention, Instruction, Reduce
from amptutor.kernels.strides import ceil_divide

_TILE = 64  # A thread holds three tiles' sums at once.


class _ScoresLoop(Loop):
    """A loop whose loads of the products are registers. Its last axis is the columns."""

    def __init__(self, kernel: FusedAttention) -> None:
        operands = [step.operand for step in kernel.loop.formula if step.operand]
        super().__init__(kernel.loop.shape, axis=0, width=1, operands=operands)
        self._products = [product.target for product in kernel.products]

    def _expression(self, i: int, step: Instruction, formula: Formula, *, is_aliased: bool) -> str:
        if step.operand is not None and step.operand.buffer in self._products:
            return f"products[{self._products.index(step.operand.buffer)}]"
        return super()._expression(i, step, formula, is_aliased=is_aliased)


def plan_attention(kernel: FusedAttention, uses_tensor_cores: UsesTensorCores) -> list[Launch]:
    batch, rows, columns, _, query, *_ = kernel.products[0]
    require_indexable(batch * rows, columns)
    engine, file = choose_engine(query.buffer.dtype, _TILE, uses_tensor_cores)
    loop, last = _ScoresLoop(kernel), len(kernel.loop.shape) - 1
    signature = loop.signature
    signature.add("unsigned", "rows", rows)
    signature.add("unsigned", "columns", columns)
    factors = []
    for number, matmul in enumerate(kernel.products):
        product = as_product(matmul)
        left = product.left.loader(signature, f"left{number}", "rows")
        right = product.right.loader(signature, f"right{number}", "columns")
        depth = signature.add("unsigned", f"depth{number}", product.depth)
        factors.append(f"factors({left}, {right}, {depth})")

    of_line = loop.coordinates("line", range(last))
    loop.evaluate(kernel.loop.formula)
    result = len(kernel.loop.formula) - 1  # A pruned formula ends in its result.
    body = [
        engine,
        f"const auto formula = [&]({loop.index} line, unsigned c{last}, const float* products) {{",
        *indent([*of_line, *loop.body(), f"return v{result};"]),
        "};",
    ]
    if isinstance(kernel.loop, Reduce):
        function, target = kernel.loop.function, kernel.loop.target
        stored, tiles = C_TYPES[target.buffer.dtype], ceil_divide(rows, _TILE)
        signature.add(f"{stored}*", "out", Address(target.buffer, target.offset))
        signature.add("Divisor", "row_tiles", divisor(tiles))
        signature.add("float", "identity", identity(function, float32))
        combination = spell(COMBINERS[function], float32, ["a", "b"])
        body += [
            f"const auto combine = [](float a, float b) {{ return {combination}; }};",
            f"const auto store = [&]({loop.index} line, float total) {{",
            *indent([*of_line, f"out[{loop.offset('out', target)}] = narrow<{stored}>(total);"]),
            "};",
            "reduce_scores<Engine>(row_tiles, identity, combine, store, formula,",
        ]
    else:
        assert kernel.matmul is not None
        product = as_product(kernel.matmul)
        tiles = ceil_divide(product.rows, _TILE) * ceil_divide(product.columns, _TILE)
        right = product.right.loader(signature, "right", "product.columns")
        epilogue = add_target(signature, product, _TILE, product.target, product.depth, None)
        transposed = str(not product.left.along_depth).lower()
        body.append(f"multiply_scores<Engine, {transposed}>({right}, {epilogue}, product, formula,")
    body += indent((",\n".join(factors) + ");").splitlines())
    launch = signature.launch(
        "attention",
        body,
        grid=(batch * tiles, 1),
        block=2 * _TILE,
        files=("layouts", "loading", "gemm", file, "attention"),
        bounds=(2 * _TILE, "1"),
    )
    return [launch]
