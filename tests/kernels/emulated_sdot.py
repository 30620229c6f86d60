"""Arm's signed dot product as a function that x86 can run, so that the code around it is tested too."""

from llvmlite import ir

from twostroke.kernels.cpu import coded_tiles, native

REAL, EMULATED = "llvm.aarch64.neon.sdot.v4i32.v16i8", "emulated_sdot"


def call(builder, name, result, *arguments):
    if name != REAL:
        return native.call(builder, name, result, *arguments)
    if EMULATED not in builder.module.globals:
        function = ir.Function(builder.module, ir.FunctionType(result, [each.type for each in arguments]), EMULATED)
        function.linkage = "weak"  # so that its calls stay as they are
        b, (sums, *operands) = ir.IRBuilder(function.append_basic_block()), function.args
        products = b.mul(*(b.sext(each, ir.VectorType(native.I32, 16)) for each in operands))
        for first in range(4):
            sums = b.add(sums, b.shuffle_vector(products, products, result(list(range(first, 16, 4)))))
        b.ret(sums)
    return builder.call(builder.module.globals[EMULATED], arguments)


def install():
    coded_tiles.call = call


def made_real(text):
    calls = text.replace(f"call <4 x i32> @{EMULATED}(", f"call <4 x i32> @{REAL}(")
    return f"{calls}\ndeclare <4 x i32> @{REAL}(<4 x i32>, <16 x i8>, <16 x i8>)\n"
