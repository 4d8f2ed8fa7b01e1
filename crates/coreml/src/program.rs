//! An ML Program for `y = x · weightsᵀ`, with the weights as an input, in the package that Core ML compiles.
//!
//! Each function here makes one message of Core ML's `Model.proto`, `FeatureTypes.proto` or `MIL.proto`. Its constants
//! are the numbers of that message's fields.

use crate::protobuf::Message;
use half::f16;
use lowbeam_place::f16_matmul::{MatmulShape, WeightFormat};
use std::{fs, io, path::Path};

/// The names of the program's two inputs and of its output.
pub const ACTIVATIONS: &str = "x";
pub const WEIGHTS: &str = "weights";
pub const RESULT: &str = "y";

const MANIFEST: &str = r#"{
  "fileFormatVersion": "1.0.0",
  "itemInfoEntries": {
    "6C6F7762-6561-4D00-8000-000000000001": {
      "author": "com.apple.CoreML",
      "description": "One matmul of lowbeam",
      "name": "model.mlmodel",
      "path": "com.apple.CoreML/model.mlmodel"
    }
  },
  "rootModelIdentifier": "6C6F7762-6561-4D00-8000-000000000001"
}
"#;

/// Writes the package as a new folder, whose name must end in `.mlpackage`.
pub fn write_package(folder: &Path, shape: MatmulShape) -> io::Result<()> {
    let data = folder.join("Data/com.apple.CoreML");
    fs::create_dir_all(&data)?;
    fs::write(data.join("model.mlmodel"), model(shape))?;
    fs::write(folder.join("Manifest.json"), MANIFEST)
}

/// MIL's `DataType`, with its values.
#[derive(Clone, Copy)]
enum DataType {
    Bool = 1,
    String = 2,
    Float16 = 10,
    Int8 = 21,
}

/// An input or the output of the program.
#[derive(Clone, Copy)]
struct Operand {
    name: &'static str,
    format: WeightFormat,
    shape: [usize; 2],
}

impl Operand {
    /// Its `ValueType`, for the program.
    fn value_type(&self) -> Message {
        let data_type = match self.format {
            WeightFormat::Int8 => DataType::Int8,
            WeightFormat::F16 => DataType::Float16,
        };
        value_type(data_type, &self.shape)
    }

    /// Its `FeatureDescription`, for the model's interface.
    fn feature_description(&self) -> Message {
        const NAME: usize = 1;
        const TYPE: usize = 3;
        const MULTI_ARRAY_TYPE: usize = 5;
        const ARRAY_SHAPE: usize = 1;
        const ARRAY_DATA_TYPE: usize = 2;
        // These are the values of `ArrayDataType`.
        let data_type = match self.format {
            WeightFormat::Int8 => 0x2_0008,
            WeightFormat::F16 => 0x1_0010,
        };
        let array = Message::default().integers(ARRAY_SHAPE, &self.shape).integer(ARRAY_DATA_TYPE, data_type);
        Message::of(NAME, self.name).field(TYPE, Message::of(MULTI_ARRAY_TYPE, array))
    }
}

/// The `Model`, which is the whole file.
fn model(MatmulShape { rows, outputs, inputs, weight_format }: MatmulShape) -> Message {
    const SPECIFICATION_VERSION: usize = 1;
    const DESCRIPTION: usize = 2;
    const ML_PROGRAM: usize = 502;
    const DESCRIPTION_INPUT: usize = 1;
    const DESCRIPTION_OUTPUT: usize = 10;

    let x = Operand { name: ACTIVATIONS, format: WeightFormat::F16, shape: [rows, inputs] };
    let weights = Operand { name: WEIGHTS, format: weight_format, shape: [outputs, inputs] };
    let result = Operand { name: RESULT, format: WeightFormat::F16, shape: [rows, outputs] };
    // These are the oldest that take such an input: those of macOS 26, and of macOS 13.
    let (version, opset) = match weight_format {
        WeightFormat::Int8 => (10, "CoreML9"),
        WeightFormat::F16 => (7, "CoreML6"),
    };
    let description = Message::of(DESCRIPTION_INPUT, x.feature_description())
        .field(DESCRIPTION_INPUT, weights.feature_description())
        .field(DESCRIPTION_OUTPUT, result.feature_description());
    Message::default()
        .integer(SPECIFICATION_VERSION, version)
        .field(DESCRIPTION, description)
        .field(ML_PROGRAM, program(opset, x, weights, result))
}

/// The `Program`, which has one `Function`.
fn program(opset: &str, x: Operand, weights: Operand, result: Operand) -> Message {
    const VERSION: usize = 1;
    const FUNCTIONS: usize = 2;
    const FUNCTION_INPUTS: usize = 1;
    const FUNCTION_OPSET: usize = 2;
    const FUNCTION_BLOCKS: usize = 3;
    let function = Message::default()
        .entry(FUNCTION_INPUTS, x.name, x.value_type())
        .entry(FUNCTION_INPUTS, weights.name, weights.value_type())
        .field(FUNCTION_OPSET, opset)
        .entry(FUNCTION_BLOCKS, opset, block(x, weights, result));
    Message::default().integer(VERSION, 1).entry(FUNCTIONS, "main", function)
}

/// The function's `Block`: it widens the weights to f16 if they are int8, and then multiplies.
fn block(x: Operand, weights: Operand, result: Operand) -> Message {
    const OUTPUTS: usize = 2;
    const OPERATIONS: usize = 3;
    let mut operations = Vec::new();
    let mut f16_weights = weights;
    if weights.format == WeightFormat::Int8 {
        f16_weights = Operand { name: "halves", format: WeightFormat::F16, ..weights };
        operations.push(constant("step", DataType::Float16, &f16::from_f32(1.0 / 128.0).to_le_bytes()));
        let arguments = [("input", weights.name), ("scale", "step")];
        operations.push(operation("dequantize", &arguments, f16_weights.name, f16_weights.value_type()));
    }
    operations.push(constant("straight", DataType::Bool, &[0]));
    operations.push(constant("turned", DataType::Bool, &[1]));
    let arguments = [("x", x.name), ("y", f16_weights.name), ("transpose_x", "straight"), ("transpose_y", "turned")];
    operations.push(operation("matmul", &arguments, result.name, result.value_type()));

    let mut block = Message::of(OUTPUTS, result.name);
    for operation in operations {
        block = block.field(OPERATIONS, operation);
    }
    block
}

const OPERATION_ATTRIBUTES: usize = 5;

/// An `Operation` with one output. Each argument is the name of a parameter, and that of the value that it gets.
fn operation(kind: &str, arguments: &[(&str, &str)], output_name: &str, output_type: Message) -> Message {
    const TYPE: usize = 1;
    const INPUTS: usize = 2;
    const OUTPUTS: usize = 3;
    const ARGUMENT_BINDINGS: usize = 1;
    const BINDING_NAME: usize = 1;
    let mut operation = Message::of(TYPE, kind);
    for &(parameter, value) in arguments {
        let argument = Message::of(ARGUMENT_BINDINGS, Message::of(BINDING_NAME, value));
        operation = operation.entry(INPUTS, parameter, argument);
    }
    let name = scalar(DataType::String, output_name.as_bytes());
    operation.entry(OUTPUTS, output_name, output_type).entry(OPERATION_ATTRIBUTES, "name", name)
}

/// The `Operation` that defines a scalar constant.
fn constant(name: &str, data_type: DataType, bytes: &[u8]) -> Message {
    let value = scalar(data_type, bytes);
    operation("const", &[], name, value_type(data_type, &[])).entry(OPERATION_ATTRIBUTES, "val", value)
}

/// The `Value` of a scalar, which is given as its bytes.
fn scalar(data_type: DataType, bytes: &[u8]) -> Message {
    const TYPE: usize = 2;
    const IMMEDIATE_VALUE: usize = 3;
    const IMMEDIATE_TENSOR: usize = 1;
    const TENSOR_BOOLS: usize = 3;
    const TENSOR_STRINGS: usize = 4;
    const TENSOR_BYTES: usize = 7;
    const LIST_VALUES: usize = 1;
    let list_field = match data_type {
        DataType::Bool => TENSOR_BOOLS,
        DataType::String => TENSOR_STRINGS,
        DataType::Float16 | DataType::Int8 => TENSOR_BYTES,
    };
    let tensor = Message::of(list_field, Message::of(LIST_VALUES, bytes));
    Message::of(TYPE, value_type(data_type, &[])).field(IMMEDIATE_VALUE, Message::of(IMMEDIATE_TENSOR, tensor))
}

/// The `ValueType` of a tensor with a fixed shape.
fn value_type(data_type: DataType, shape: &[usize]) -> Message {
    const TENSOR_TYPE: usize = 1;
    const TENSOR_DATA_TYPE: usize = 1;
    const TENSOR_RANK: usize = 2;
    const TENSOR_DIMENSIONS: usize = 3;
    const DIMENSION_CONSTANT: usize = 1;
    const CONSTANT_SIZE: usize = 1;
    let mut tensor = Message::default().integer(TENSOR_DATA_TYPE, data_type as usize).integer(TENSOR_RANK, shape.len());
    for &size in shape {
        let dimension = Message::of(DIMENSION_CONSTANT, Message::default().integer(CONSTANT_SIZE, size));
        tensor = tensor.field(TENSOR_DIMENSIONS, dimension);
    }
    Message::of(TENSOR_TYPE, tensor)
}
