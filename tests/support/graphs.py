"""Small ONNX models, and ONNX Runtime as their oracle."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper, parser


def model_from(text, opset=17, **weights):
    """A model from ONNX's text form of a graph, with these initializers."""
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> graph {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items()
    )
    return model


def one_node(op_type, x, *weights, opset=17, **attrs):
    names = [f"w{i}" for i in range(len(weights))]
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *names], ["y"], **attrs)],
        "one node",
        [helper.make_tensor_value_info("x", kind, x.shape)],
        [helper.make_tensor_value_info("y", kind, None)],
        list(map(numpy_helper.from_array, weights, names)),
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def oracle(model):
    """Takes a ModelProto or a path, and returns a function like `Model.run`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # starting a pool costs more than a small model does
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if hasattr(model, "graph") else model
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def normal(*shape):
    return np.random.default_rng(list(shape)).standard_normal(shape, np.float32)
