//! Tensors that are repacked from several of a file's when they are opened.

use super::{Source, Tensor};
use crate::{
    BlockValues, CodeLayout, Codec, Element, GlobalScale, InputTransform, Number, QuantizedParts, Result, Zeros,
    in_tensor, repack::Repacker,
};
use std::sync::Arc;

impl Tensor {
    /// Checks the sizes of the parts, and chooses the codec that holds them. It reads nothing but act-order's indices.
    ///
    /// Each [`Matrix::open`](crate::Matrix::open) repacks just the rows that it shows, and owns them.
    pub fn from_parts(name: impl Into<String>, parts: QuantizedParts) -> Result<Self> {
        let name = name.into();
        let shape = parts.shape.clone();
        let repacker = Repacker::new(parts).map_err(|error| in_tensor(error, &name))?;
        let column_order = repacker.column_order.clone();
        let tensor = Self::with_source(name, repacker.codec, shape, |_| Ok(Source::Repacked(Arc::new(repacker))))?;
        match column_order {
            Some(order) => tensor.with_input_transform(InputTransform::permutation(order)?),
            None => Ok(tensor),
        }
    }

    /// A stored `NVFP4` or `F8_E4M3` tensor of GGUF, times `scales`, which has an f32 for each of its matrices.
    pub fn scaled_by(&self, scales: &Tensor) -> Result<Self> {
        let refusal = || self.error("its scales must be f32, and it NVFP4 or F8_E4M3; convert the model again");
        let (Source::Stored(codes), Source::Stored(storage), Codec::F32) =
            (&self.0.source, &scales.0.source, scales.codec())
        else {
            return Err(refusal());
        };
        let values =
            BlockValues { number: Number::F32, storage: storage.clone(), block: [usize::MAX; 2], is_transposed: false };
        let fp8 = QuantizedParts {
            shape: self.shape().to_vec(),
            element: Element::E4m3,
            layout: CodeLayout::Rows,
            codes: codes.clone(),
            scales: Some(values.clone()),
            zeros: Zeros::None,
            global_scale: None,
            group_indices: None,
        };
        let parts = match self.codec() {
            Codec::GgufFp8 => fp8,
            Codec::GgufNvfp4 => QuantizedParts {
                element: Element::E2m1,
                layout: CodeLayout::GgufNvfp4,
                scales: None,
                global_scale: Some(GlobalScale { values, is_divisor: false, multiplier: 1.0 }),
                ..fp8
            },
            _ => return Err(refusal()),
        };
        Self::from_parts(self.name(), parts)
    }
}
