"""The FLOPs and the least bytes of one call of an operator, from its shapes.

Matrix work is counted as by PyTorch's FLOP counter: two for each multiply-add, and none for a bias or a softmax.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import zip_longest
from math import prod
from typing import NamedTuple

from nsys_diagnose.catalogue import families
from nsys_diagnose.catalogue import operators as catalogue
from nsys_diagnose.catalogue.operators import Form, Formula
from nsys_diagnose.model.operators import TYPE_BYTES, Shape, Signature

MAX_ELEMENTS = 2**48  # no GPU holds more, so the shapes are damaged


class Work(NamedTuple):
    flops: int | None = None
    size_bytes: int | None = None
    upper_bound: bool = False
    weight_share: float = 0
    """Of the bytes, those that are read once whatever the batch."""

    def times(self, calls: float) -> "Work":
        flops, size_bytes = (amount and round(amount * calls) for amount in (self.flops, self.size_bytes))
        return self._replace(flops=flops, size_bytes=size_bytes)


UNKNOWN = Work()


@dataclass(frozen=True)
class Call:
    """A call, with the evidence that stands in for arguments that the trace does not record."""

    signature: Signature
    kernel: str = ""
    """The name of its main kernel."""
    gradients: int = 0
    """The union of `catalogue.gradient` over its kernels."""
    outputs: tuple[Shape, ...] = ()
    """Tensors that may be a convolution's result, the likeliest first."""

    def shape(self, place: int) -> Shape:
        shapes = self.signature.shapes or ()
        return shapes[place] if place < len(shapes) else ()

    def element_bytes(self, place: int) -> int | None:
        return TYPE_BYTES.get(self.signature.type_of(place) or "") or catalogue.element_bytes(self.kernel)

    def size_bytes(self, place: int, elements: int) -> int | None:
        """Of so many elements of one argument's type."""
        size = self.element_bytes(place)
        return size and size * elements


def _total(sizes: Iterable[int | None]) -> int | None:
    listed = list(sizes)
    return None if None in listed else sum(size or 0 for size in listed)


def _result_bytes(call: Call, formula: Formula, elements: int) -> int | None:
    if formula.result_type is None:
        return call.size_bytes(formula.first, elements)
    # The argument's place depends on the lists of tensors before it. No later one can be taken for a type.
    named = [catalogue.SCALAR_TYPES.get(int(values[0])) for values in call.signature.scalars if values]
    return TYPE_BYTES[next(filter(None, reversed(named)), formula.result_type)] * elements


def _values_per_element(call: Call, formula: Formula) -> int:
    return 2 if (call.signature.type_of(formula.first) or families.precision(call.kernel)) == "fp4" else 1


def _product(call: Call, formula: Formula) -> Work:
    left, right = call.shape(formula.first), call.shape(formula.first + 1)
    if not left or not right or left[-1] != right[-2:][0] or left[:-2] != right[:-2]:
        return UNKNOWN
    columns = right[-1] if len(right) > 1 else 1
    read_bytes = call.size_bytes(
        formula.first, prod(left) + prod(right) + (prod(call.shape(0)) if formula.first else 0)
    )
    size_bytes = _total([read_bytes, _result_bytes(call, formula, prod(left[:-1]) * columns)])
    weight_bytes = call.size_bytes(formula.first, prod(right)) if len(right) <= 2 else None
    flops = 2 * prod(left) * columns * _values_per_element(call, formula)
    return Work(flops, size_bytes, weight_share=weight_bytes / size_bytes if weight_bytes and size_bytes else 0)


def _grouped_product(call: Call, formula: Formula) -> Work:
    """An operand of two dimensions is parted among the groups by offsets, which need not reach its end."""
    left, right = call.shape(0), call.shape(1)
    if len(left) == len(right) == 3:
        return _product(call, formula)
    if not {len(left), len(right)} <= {2, 3} or left[-1] != right[-2]:
        return UNKNOWN
    rows, depth, columns = *left[-2:], right[-1]
    # Where the inner dimension is parted, each group has a result of its own. The offsets are the last vector.
    vectors = [shape[0] for shape in (call.signature.shapes or ())[2:] if len(shape) == 1]
    results = vectors[-1] if len(left) == len(right) and vectors else 1
    # The weights of a group with no rows are not read.
    right_count, left_count = min(prod(right[:-2]), rows), min(prod(left[:-2]), columns)
    read_bytes = call.size_bytes(0, (left_count * rows + right_count * columns) * depth)
    size_bytes = _total([read_bytes, _result_bytes(call, formula, results * rows * columns)])
    return Work(2 * rows * depth * columns * _values_per_element(call, formula), size_bytes, upper_bound=True)


def _is_direct(source: Shape, weight: Shape, result: Shape) -> bool:
    """Whether a convolution with this weight can turn `source` into `result`. Padding is at most the filter's reach."""
    return (
        len(source) == len(weight) == len(result) > 2
        and result[:2] == (source[0], weight[0])
        and source[1] % max(weight[1], 1) == 0
        and all(out < size + width for size, width, out in zip(source[2:], weight[2:], result[2:], strict=True))
    )


def _convolution_flops(source: Shape, weight: Shape, result: Shape, transposed: bool | None) -> int | None:
    """A transposed convolution is a direct one with its ends swapped. If both fit, the direct one is what shrinks."""
    readings = [
        2 * source[0] * prod(weight) * prod(after[2:])
        for swapped, before, after in ((False, source, result), (True, result, source))
        if transposed in (None, swapped) and _is_direct(before, weight, after)
    ]
    return min(readings, default=None)


def _transposed(call: Call, formula: Formula) -> bool | None:
    flag = call.signature.scalar((formula.option or 0) + 3)
    return (bool(flag[0]) if flag else None) if formula.transposable else False


def _stated_result(call: Call, formula: Formula) -> Shape | None:
    """From stride, padding, dilation and, if it is transposed, output padding and groups."""
    source, weight, transposed = call.shape(0), call.shape(1), _transposed(call, formula)
    given = [call.signature.scalar((formula.option or 0) + step) for step in (0, 1, 2, 4, 5)[: 5 if transposed else 3]]
    if transposed is None or not all(given) or len(source) != len(weight) or len(source) < 3:
        return None
    lengths = []
    values = [[int(number) for number in option or ()] for option in given]
    for axis, (size, width) in enumerate(zip(source[2:], weight[2:], strict=True)):
        stride, padding, dilation, *rest = (option[axis % len(option)] for option in values)
        reach = dilation * (width - 1) - 2 * padding
        lengths.append((size - 1) * stride + reach + rest[0] + 1 if rest else (size - reach - 1) // max(stride, 1) + 1)
    return (source[0], weight[1] * values[4][0] if transposed else weight[0], *lengths)


def _convolution(call: Call, formula: Formula) -> Work:
    source, weight, stated = call.shape(0), call.shape(1), _stated_result(call, formula)
    for result in (stated,) if stated else call.outputs:
        if flops := _convolution_flops(source, weight, result, _transposed(call, formula)):
            elements = prod(source) + prod(weight) + prod(result)
            return Work(flops, call.size_bytes(0, elements), weight_share=prod(weight) / elements)
    return UNKNOWN


def _convolution_backward(call: Call, formula: Formula) -> Work:
    """Each of the two gradients costs what the forward pass does. A first layer needs only the weight's."""
    result, source, weight = call.shape(0), call.shape(1), call.shape(2)
    if not (flops := _convolution_flops(source, weight, result, _transposed(call, formula))):
        return UNKNOWN
    if wanted := call.signature.scalar((formula.option or 0) + 6):
        count = sum(map(bool, wanted[:2]))
    else:
        count = 1 if call.gradients in (catalogue.WEIGHT_GRADIENT, catalogue.INPUT_GRADIENT) else 2
    elements = prod(result) + count * (prod(source) + prod(weight))
    return Work(count * flops, call.size_bytes(0, elements), weight_share=count * prod(weight) / max(elements, 1))


def _attention(call: Call, formula: Formula) -> Work:
    """Tensors are batch, heads, length and width. The backward pass computes the scores again."""
    query, key, value = (call.shape(formula.first + step) for step in range(3))
    if not len(query) == len(key) == len(value) == 4 or (formula.offsets and call.shape(formula.offsets)):
        return UNKNOWN  # the lengths of packed sequences are on the GPU
    if formula.heads_last:
        query, key, value = ((shape[0], shape[2], shape[1], shape[3]) for shape in (query, key, value))
    if query[3] != key[3] or key[2] != value[2]:
        return UNKNOWN
    window = call.signature.scalar(formula.window) if formula.window else None
    slides = window is not None and 0 <= next(iter(window), -1) < key[2]
    flag = call.signature.scalar(formula.option or 0)
    causal = bool(flag[0]) if flag else catalogue.is_causal(call.kernel)
    square = query[2] == key[2] > 1
    scores = prod(query[:3]) * key[2] // (2 if causal and square else 1)
    elements = prod(query) + prod(key) + prod(value) + prod(query[:3]) * value[3]
    backward = formula.form == Form.ATTENTION_BACKWARD
    widths = 3 * key[3] + 2 * value[3] if backward else key[3] + value[3]
    size_bytes = call.size_bytes(0, elements * (2 if backward else 1))
    return Work(2 * scores * widths, size_bytes, slides or (causal is None and square))


def _experts(call: Call, formula: Formula) -> Work:
    """The tokens, each expert's two matrices, and each token's weights for the experts that it goes to."""
    tokens, up, down, chosen = (call.shape(place) for place in range(4))
    if not (len(tokens) == len(chosen) == 2 and len(up) == len(down) == 3 and up[2] == tokens[1] == down[1]):
        return UNKNOWN  # as with packed weights
    each, count = prod(up[1:]) + prod(down[1:]), max(up[0], 1)
    # An expert that no token goes to is not read. Tokens are taken to choose evenly.
    used = count * (1 - max(1 - chosen[1] / count, 0) ** tokens[0])
    size_bytes = _total([call.size_bytes(1, round(used * each)), call.size_bytes(0, 2 * prod(tokens))])
    return Work(2 * prod(chosen) * each, size_bytes)


def _sweep(call: Call, formula: Formula) -> Work:
    """Weights, statistics and a reduction's result are small beside the tensor, and are left out."""
    elements = prod(call.shape(0))
    return Work(formula.flops * elements, call.size_bytes(0, (formula.reads + formula.writes) * elements))


def _pointwise(call: Call, formula: Formula) -> Work:
    shapes = {place: call.shape(place) for place in range(formula.reads) if call.shape(place)}
    elements = prod(map(max, zip_longest(*map(reversed, shapes.values()), fillvalue=1)))
    read = (prod(shape) if at == formula.mask else call.size_bytes(at, prod(shape)) for at, shape in shapes.items())
    widest = max((at for at in shapes if at != formula.mask), key=lambda at: call.element_bytes(at) or 0, default=0)
    written = call.size_bytes(widest, formula.writes * elements), formula.writes_mask * elements
    return Work(formula.flops * elements, _total([*read, *written]))


def _lists(call: Call, formula: Formula) -> Work:
    """Lists of tensors with like shapes, one after another. The most lists that fit give the least work."""
    shapes = [shape for shape in call.signature.shapes or () if shape]
    count = next(n for n in range(formula.reads, 0, -1) if shapes == shapes[: len(shapes) // n] * n)
    if not shapes or count < formula.writes:
        return UNKNOWN
    elements = sum(map(prod, shapes)) // count
    return Work(formula.flops * elements, call.size_bytes(0, (count + formula.writes) * elements))


def _copy(call: Call, formula: Formula) -> Work:
    size = TYPE_BYTES.get(call.signature.type_of(1) or "") or catalogue.source_bytes(call.kernel)
    return Work(0, _total([call.size_bytes(0, prod(call.shape(0))), size and size * prod(call.shape(1))]))


def _join(call: Call, formula: Formula) -> Work:
    elements = sum(prod(shape) for shape in call.signature.shapes or () if shape)
    return Work(0, call.size_bytes(0, 2 * elements)) if elements else UNKNOWN


def _gather(call: Call, formula: Formula) -> Work:
    """Rows of a table. One that is asked for twice need be read only once."""
    table, rows = call.shape(0), prod(call.shape(formula.option or 0))
    return Work(0, call.size_bytes(0, (rows + min(rows, table[0])) * prod(table[1:]))) if table else UNKNOWN


_FORMS: dict[Form, Callable[[Call, Formula], Work]] = {
    Form.PRODUCT: _product,
    Form.GROUPED_PRODUCT: _grouped_product,
    Form.EXPERTS: _experts,
    Form.CONVOLUTION: _convolution,
    Form.CONVOLUTION_BACKWARD: _convolution_backward,
    Form.ATTENTION: _attention,
    Form.ATTENTION_BACKWARD: _attention,
    Form.SWEEP: _sweep,
    Form.POINTWISE: _pointwise,
    Form.LISTS: _lists,
    Form.COPY: _copy,
    Form.JOIN: _join,
    Form.GATHER: _gather,
}


def work_of(call: Call) -> Work:
    formula, shapes = catalogue.formula(call.signature.name), call.signature.shapes
    if formula is None or not shapes or any(prod(size or 1 for size in shape) > MAX_ELEMENTS for shape in shapes):
        return UNKNOWN
    return _FORMS[formula.form](call, formula)
