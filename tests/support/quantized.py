"""Random quantized weights of every kind, with their values worked out apart from the source's own arithmetic."""

import torch

from twostroke.kernels.quantized import QuantizedWeight

# format, group size, the scales' type, zero points, row scales, act-order
KINDS = {
    "int4": ("int4", 64, torch.bfloat16, False, False, False),
    "int5": ("int5", 64, torch.bfloat16, False, False, False),
    "int6": ("int6", 64, torch.bfloat16, False, False, False),
    "int4-zeros": ("int4", 32, torch.float16, True, False, False),
    "int4-act-order": ("int4", 128, torch.bfloat16, False, False, True),
    "int8-zeros": ("int8", 128, torch.float16, True, False, False),
    "nvfp4": ("e2m1", 16, torch.bfloat16, False, True, False),
    "fp8": ("e4m3", 128, torch.float32, False, False, False),
}


def small_float(code, exponent_bits, mantissa_bits):
    sign, exponent = code >> (exponent_bits + mantissa_bits), code >> mantissa_bits & (2**exponent_bits - 1)
    fraction, bias = code % 2**mantissa_bits / 2**mantissa_bits, 2 ** (exponent_bits - 1) - 1
    return (-1) ** sign * ((1 + fraction) * 2.0 ** (exponent - bias) if exponent else fraction * 2.0 ** (1 - bias))


def random_weight(kind, outputs, inputs):
    """The weight, and its values in float64. A product with it keeps about its input's variance."""
    format, size, scale_type, has_zeros, has_row_scales, shuffled = KINDS[kind]
    if format.startswith("int"):
        table = torch.arange(2 ** int(format[3:])).double()
    else:
        exponent_bits, mantissa_bits = int(format[1]), int(format[3])
        table = torch.tensor([small_float(code, exponent_bits, mantissa_bits) for code in range(256)]).double()
        table = table[: 2 ** (1 + exponent_bits + mantissa_bits)]
    codes, groups = torch.randint(len(table), (outputs, inputs)), torch.arange(inputs) // size
    if format == "e4m3":
        codes[codes % 128 == 127] = 1  # those are NaN
    grid = outputs, int(groups[-1]) + 1
    groups = groups[torch.randperm(inputs)] if shuffled else groups
    scales = ((0.5 + torch.rand(grid)) / table.std() / inputs**0.5).to(scale_type)
    zeros = torch.randint(len(table), grid, dtype=torch.uint8) if has_zeros else None
    row_scales = 0.5 + torch.rand(outputs) if has_row_scales else None
    values = table[codes] - (zeros[:, groups] if has_zeros else len(table) // 2 * format.startswith("int"))
    values *= scales[:, groups].double() * (row_scales[:, None] if has_row_scales else 1)
    return QuantizedWeight(format, codes.to(torch.uint8), scales, groups, zeros, row_scales), values
