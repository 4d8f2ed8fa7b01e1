"""Open a package with coremltools, infer its types again, and evaluate it. Prints what it finds as one line."""

import sys

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import types


def evaluate(function, target, inputs):
    """Feeds constants to the same operations, whose values coremltools then computes itself."""

    @mb.program(input_specs=[], opset_version=target)
    def folded():
        values = {name: mb.const(val=value) for name, value in inputs.items()}
        for op in function.operations:
            given = {name: values[var.name] for name, var in op.inputs.items()}
            if op.op_type == "dequantize":
                result = mb.const(val=mb.dequantize(**given).op.materialized_val_inference())
            else:
                result = mb.const(val=op.val.val) if op.op_type == "const" else getattr(mb, op.op_type)(**given)
            values[op.outputs[0].name] = result
        return values[function.outputs[0].name]

    return folded.functions["main"].outputs[0].val


for path in sys.argv[1:]:
    spec = ct.models.MLModel(path, skip_model_load=True).get_spec()
    function = load(spec, spec.specificationVersion).functions["main"]
    function.validate()
    variables = [*function.inputs.values(), *function.outputs]
    kinds = ct.proto.FeatureTypes_pb2.ArrayFeatureType.ArrayDataType
    for feature, var in zip([*spec.description.input, *spec.description.output], variables, strict=True):
        array, kind = feature.type.multiArrayType, types.builtin_to_string(var.dtype)
        assert (feature.name, tuple(array.shape)) == (var.name, var.shape)
        assert kinds.Name(array.dataType) == {"fp16": "FLOAT16", "int8": "INT8"}[kind]

    random = np.random.default_rng(0)
    x, codes = (random.integers(-2, 3, var.shape) for var in variables[:2])
    weights = codes.astype(np.int8) if variables[1].dtype == types.int8 else (codes / 128).astype(np.float16)
    y = evaluate(function, ct.target(spec.specificationVersion), {"x": x.astype(np.float16), "weights": weights})
    np.testing.assert_array_equal(y, x @ codes.T / 128)
    print(*(f"{types.builtin_to_string(var.dtype)}{list(var.shape)}" for var in variables))
