//! An ML Program for `y = x · weightsᵀ`, with the weights as an input, in the package that Core ML compiles.
//!
//! The numbers of the fields are those of Core ML's `Model.proto`, `FeatureTypes.proto` and `MIL.proto`.

use lowbeam_place::half::{Form, Sides};
use std::{fs, io, path::Path};

/// The names of the activations, of the weights and of the result.
pub const NAMES: [&str; 3] = ["x", "weights", "y"];

const MANIFEST: &str = r#"{
  "fileFormatVersion": "1.0.0",
  "itemInfoEntries": {
    "6C6F7762-6561-4D00-8000-000000000001": {
      "author": "com.apple.CoreML",
      "description": "One product of lowbeam",
      "name": "model.mlmodel",
      "path": "com.apple.CoreML/model.mlmodel"
    }
  },
  "rootModelIdentifier": "6C6F7762-6561-4D00-8000-000000000001"
}
"#;

/// Makes the folder, whose name must end in `.mlpackage`.
pub fn write_package(folder: &Path, sides: Sides) -> io::Result<()> {
    let data = folder.join("Data/com.apple.CoreML");
    fs::create_dir_all(&data)?;
    fs::write(data.join("model.mlmodel"), model(sides).0)?;
    fs::write(folder.join("Manifest.json"), MANIFEST)
}

/// A protocol buffer.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(mut self, mut number: usize) -> Self {
        while number >= 128 {
            self.0.push(number as u8 | 128);
            number >>= 7;
        }
        self.0.push(number as u8);
        self
    }

    fn number(self, field: usize, number: usize) -> Self {
        self.varint(field << 3).varint(number)
    }

    fn with(self, field: usize, bytes: impl AsRef<[u8]>) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(bytes.as_ref().len());
        message.0.extend(bytes.as_ref());
        message
    }

    /// An entry of a map, which is also the form of a name with a type.
    fn named(self, field: usize, name: &str, value: Message) -> Self {
        self.with(field, of(1, name).with(2, value))
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn of(field: usize, bytes: impl AsRef<[u8]>) -> Message {
    Message::default().with(field, bytes)
}

/// MIL's types of numbers.
const BOOL: usize = 1;
const STRING: usize = 2;
const FLOAT16: usize = 10;
const INT8: usize = 21;

fn tensor_type(kind: usize, shape: &[usize]) -> Message {
    let dimension = |tensor: Message, &size: &usize| tensor.with(3, of(1, Message::default().number(1, size)));
    of(1, shape.iter().fold(Message::default().number(1, kind).number(2, shape.len()), dimension))
}

/// A scalar, given as the list of its bytes.
fn scalar(kind: usize, bytes: &[u8]) -> Message {
    let list = match kind {
        BOOL => 3,
        STRING => 4,
        _ => 7,
    };
    of(2, tensor_type(kind, &[])).with(3, of(1, of(list, of(1, bytes))))
}

fn operation(kind: &str, inputs: &[(&str, &str)], name: &str, output: Message) -> Message {
    let bind =
        |operation: Message, &(parameter, value): &(&str, &str)| operation.named(2, parameter, of(1, of(1, value)));
    inputs.iter().fold(of(1, kind), bind).named(3, name, output).named(5, "name", scalar(STRING, name.as_bytes()))
}

fn constant(name: &str, kind: usize, bytes: &[u8]) -> Message {
    operation("const", &[], name, tensor_type(kind, &[])).named(5, "val", scalar(kind, bytes))
}

fn feature(name: &str, kind: usize, [rows, columns]: [usize; 2]) -> Message {
    let kind = if kind == INT8 { 0x2_0008 } else { 0x1_0010 };
    of(1, name).with(3, of(5, of(1, Message::default().varint(rows).varint(columns)).number(2, kind)))
}

fn model(Sides { rows, outputs, inputs, form }: Sides) -> Message {
    let ([x, weights, y], mut block) = (NAMES, of(2, NAMES[2]));
    let (version, operations, kind, halves) = match form {
        Form::Int8 => (10, "CoreML9", INT8, "halves"),
        Form::F16 => (7, "CoreML6", FLOAT16, weights),
    };
    if form == Form::Int8 {
        let widen = operation(
            "dequantize",
            &[("input", weights), ("scale", "step")],
            halves,
            tensor_type(FLOAT16, &[outputs, inputs]),
        );
        block =
            block.with(3, constant("step", FLOAT16, &half::f16::from_f32(1.0 / 128.0).to_le_bytes())).with(3, widen);
    }
    let arguments = [("x", x), ("y", halves), ("transpose_x", "straight"), ("transpose_y", "turned")];
    let block = (block.with(3, constant("straight", BOOL, &[0])).with(3, constant("turned", BOOL, &[1])))
        .with(3, operation("matmul", &arguments, y, tensor_type(FLOAT16, &[rows, outputs])));
    let function = Message::default()
        .named(1, x, tensor_type(FLOAT16, &[rows, inputs]))
        .named(1, weights, tensor_type(kind, &[outputs, inputs]))
        .with(2, operations)
        .named(3, operations, block);
    let description = of(1, feature(x, FLOAT16, [rows, inputs]))
        .with(1, feature(weights, kind, [outputs, inputs]))
        .with(10, feature(y, FLOAT16, [rows, outputs]));
    Message::default()
        .number(1, version)
        .with(2, description)
        .with(502, Message::default().number(1, 1).named(2, "main", function))
}
