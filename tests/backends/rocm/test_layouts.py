"""Our matrix units against the register layouts that AMD's Matrix Instruction Calculator prints.

The formulas are those of `matrix_calculator.py -a ARCHITECTURE -i INSTRUCTION -d`, which are the same for
f16 and bf16, and for CDNA 2 and 3. In each, A's i and the j of B and D are lane % 16.
"""

from types import SimpleNamespace

import numpy as np
import pytest

from tvm_stack.kernels.gpu.matrix_unit import UNITS

# Lanes, registers of A and of D, the k of a register's half, and the i of a register of D.
AMD = {
    "mfma": (
        (64, 2, 4),
        lambda lane, gpr, half: 4 * (lane // 16) + 2 * gpr + half,
        lambda lane, gpr: 4 * (lane // 16) + gpr % 4,
    ),
    "wmma11": ((32, 8, 8), lambda lane, gpr, half: 2 * gpr + half, lambda lane, gpr: 2 * gpr + lane // 16),
    "wmma12": (
        (32, 4, 8),
        lambda lane, gpr, half: 8 * (gpr // 2) + 4 * (lane // 16) + 2 * (gpr % 2) + half,
        lambda lane, gpr: 8 * (lane // 16) + gpr,
    ),
}


def lanes_of(name):
    """Each lane's unit, computing with numbers where it would with TIR."""
    builders = (SimpleNamespace(thread=lane, let=lambda value, _: value) for lane in range(UNITS[name].lanes))
    return [UNITS[name](builder, "float16") for builder in builders]


@pytest.mark.parametrize("name", AMD)
def test_the_instruction_gives_our_fragments_our_product(name):
    (sizes, k_of, i_of), units = AMD[name], lanes_of(name)
    assert (len(units), units[0].words, units[0].cells) == sizes
    left, right = np.random.default_rng(0).integers(-99, 99, (2, 16, 16))

    def as_the_hardware_sees(matrix, pair):
        seen = {}
        for lane, gpr, half in np.ndindex(sizes[0], sizes[1], 2):
            row, column = getattr(units[lane], pair)(gpr)
            value = matrix[row, column + half]
            assert seen.setdefault((lane % 16, k_of(lane, gpr, half)), value) == value  # copies must agree
        return np.array([[seen[row, k] for k in range(16)] for row in range(16)])

    d = as_the_hardware_sees(right, "right_pair") @ as_the_hardware_sees(left, "left_pair").T
    product = np.full((16, 16), np.nan)
    for lane, gpr in np.ndindex(sizes[0], sizes[2]):
        row, column = units[lane].cell(gpr)
        product[units[lane].rows[row], column] = d[i_of(lane, gpr), lane % 16]
    np.testing.assert_array_equal(product, left @ right.T)


@pytest.mark.parametrize("name", ["mfma", "wmma12"])
def test_sums_lie_as_the_next_left_operand_does(name):
    """So the softmax weights need no shuffle."""
    for unit in lanes_of(name):
        for index in range(unit.cells):
            (row, column), (pair_row, first) = unit.cell(index), unit.left_pair(index // 2)
            assert (unit.rows[row], column) == (pair_row, first + index % 2)
