//! Weights by their role. Hides how a file names, fuses, transposes and transforms them.

use crate::{
    Result,
    spec::{DeltaSpec, Size, Spec},
    stored::missing,
};
use lowbeam_codec::{Codec, Matrix, Tensor};
use lowbeam_plan::{HeadOrder, Vector, ensure};
use std::{ops::Range, sync::Arc};

/// The role of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Embedding,
    Positions,
    FinalNorm,
    Head,
    MixerNorm,
    MixerOutputNorm,
    FfnNorm,
    FfnOutputNorm,
    Query,
    /// The rows of a gated query that are its gate.
    QueryGate,
    Key,
    Value,
    QueryNorm,
    KeyNorm,
    AttentionOut,
    DeltaQkv,
    DeltaZ,
    DeltaA,
    DeltaB,
    DeltaConv,
    DeltaDecay,
    DeltaBias,
    DeltaNorm,
    DeltaOut,
    Ffn(Side),
    Router,
    RouterBias,
    /// One expert's matrix.
    Expert(usize, Side),
    Shared(Side),
    SharedWeight,
    /// Of a multi-token prediction head: the norms of its two inputs, the projection of both, and its last norm.
    DraftEmbeddingNorm,
    DraftHiddenNorm,
    DraftInput,
    DraftNorm,
    /// Those that some files stack, in this order, in place of the parts above.
    QueryKeyValue,
    DeltaQkvZ,
    DeltaBA,
    /// `[experts, rows, cols]`.
    Experts(Side),
    /// `[experts, gate rows and then up rows, cols]`.
    ExpertsGateUp,
    /// Divisors of the rotary frequencies.
    RopeFactors,
}

/// The matrices of a feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Gate,
    Up,
    Down,
}

impl Side {
    pub fn word(self) -> &'static str {
        match self {
            Self::Gate => "gate",
            Self::Up => "up",
            Self::Down => "down",
        }
    }
}

/// How a file stores a decoder.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The name of a part in a layer, or `None` if such files never hold it. A bias has `.bias` for `.weight`.
    pub name: fn(Part, usize) -> Option<String>,
    /// Gains are stored less 1, except the delta net's.
    pub centred_gains: bool,
    /// The layers' matrices are `[inputs, outputs]`.
    pub transposed: bool,
    /// The rows of q and k that rotate together are neighbours, not half a head apart.
    pub interleaved: bool,
    /// The delta net's decay is stored as the logarithm of its negative.
    pub log_decay: bool,
    pub head_order: HeadOrder,
}

impl Layout {
    /// Where such a file keeps each of a part's `len` channels, if not in CMF's order.
    pub fn order(&self, spec: &Spec, part: Part, len: usize) -> Option<Arc<[usize]>> {
        use Part::*;
        if matches!(part, Query | Key) && self.interleaved {
            let (dim, half) = (spec.attention.head_dim, spec.attention.head_dim.div_ceil(2));
            return Some((0..len).map(|i| i / dim * dim + i % dim % half * 2 + i % dim / half).collect());
        }
        let delta = spec.delta.as_ref().filter(|_| self.head_order == HeadOrder::Tiled)?;
        let DeltaSpec { key_heads, value_heads, value_dim, .. } = *delta;
        let dim = match part {
            DeltaQkv | DeltaConv | DeltaZ | DeltaOut => value_dim,
            DeltaA | DeltaB | DeltaDecay | DeltaBias => 1,
            _ => return None,
        };
        // The value heads come last.
        let (first, share) = (len - value_heads * dim, value_heads / key_heads);
        let tiled = |i: usize| first + (i / dim % share * key_heads + i / dim / share) * dim + i % dim;
        Some((0..first).chain((0..len - first).map(tiled)).collect())
    }
}

/// Where tensors come from: a checkpoint, or a random generator.
pub trait Source {
    /// The shape of a tensor that is stored and not yet taken.
    fn shape(&self, name: &str) -> Option<&[usize]>;

    /// The tensor, if it has this shape. Each is taken once.
    fn take(&mut self, name: &str, part: Part, shape: &[usize]) -> Result<Tensor>;
}

/// A matrix and its bias.
pub struct Projection {
    pub part: Part,
    pub matrix: Matrix,
    pub bias: Option<Vector>,
}

impl Projection {
    /// Keeps the outputs `row(0)`, `row(1)` and so on, which the caller keeps in range.
    pub fn select(&self, count: usize, row: impl Fn(usize) -> usize) -> Result<Self> {
        let matrix = self.matrix.select_rows((0..count).map(&row))?;
        Ok(Self {
            part: self.part,
            matrix,
            bias: self.bias.as_ref().map(|bias| (0..count).map(|i| bias[row(i)]).collect()),
        })
    }

    /// Keeps some inputs, in floats or 8 bits, since a codec's groups cannot be cut.
    pub fn columns(&self, columns: Range<usize>) -> Result<Self> {
        let codec = if self.matrix.codec().is_float() { self.matrix.codec() } else { Codec::Q8TwoField };
        let view = Tensor::view(self.matrix.name(), self.matrix.clone(), Some(columns.collect()))?;
        Ok(Self { part: self.part, matrix: view.matrix()?.encode(codec)?, bias: None })
    }

    fn slice(&self, part: Part, rows: Range<usize>) -> Result<Self> {
        Ok(Self {
            part,
            matrix: self.matrix.slice_rows(rows.clone())?,
            bias: self.bias.as_ref().map(|bias| bias[rows].into()),
        })
    }
}

pub struct Weights<'a> {
    pub source: &'a mut dyn Source,
    pub layout: Layout,
    /// The layer whose parts are meant.
    pub layer: usize,
}

impl Weights<'_> {
    pub fn has(&self, part: Part) -> bool {
        (self.layout.name)(part, self.layer).is_some_and(|name| self.source.shape(&name).is_some())
    }

    /// The size that the config gives, or else the rows of a stored matrix.
    pub fn rows(&self, given: Size, part: Part, max: usize) -> Result<usize> {
        given.map_or_else(|| self.dimension(part, 1, max), Ok)
    }

    /// Likewise with the columns.
    pub fn cols(&self, given: Size, part: Part, max: usize) -> Result<usize> {
        given.map_or_else(|| self.dimension(part, 0, max), Ok)
    }

    /// A small tensor, decoded.
    pub fn vector(&mut self, part: Part, shape: &[usize]) -> Result<Vector> {
        self.decode(&self.name(part), part, shape)
    }

    pub fn bias(&mut self, part: Part, len: usize) -> Result<Vector> {
        self.decode(&self.name(part).replace(".weight", ".bias"), part, &[len])
    }

    /// The factor of a norm, with any `1 +` folded in.
    pub fn gain(&mut self, part: Part, len: usize) -> Result<Vector> {
        let stored = self.vector(part, &[len])?;
        let centred = self.layout.centred_gains && part != Part::DeltaNorm;
        Ok(if centred { stored.iter().map(|gain| 1.0 + gain).collect() } else { stored })
    }

    /// `−exp(A_log)` for each head of a delta net.
    pub fn decay(&mut self, heads: usize) -> Result<Vector> {
        let stored = self.vector(Part::DeltaDecay, &[heads])?;
        let decay = if self.layout.log_decay { stored.iter().map(|log| -log.exp()).collect() } else { stored };
        let usable = decay.iter().all(|rate| (f32::MIN..=0.0).contains(rate));
        ensure!(usable, "tensor {} is not a rate of decay: download the model again", self.name(Part::DeltaDecay));
        Ok(decay)
    }

    /// An embedding or the head, which no layout transposes.
    pub fn table(&mut self, part: Part, rows: usize, cols: usize) -> Result<Matrix> {
        self.matrix(part, &[rows, cols])
    }

    pub fn projection(&mut self, part: Part, rows: usize, cols: usize, bias: bool) -> Result<Projection> {
        let matrix = match self.layout.transposed {
            true => self.matrix(part, &[cols, rows])?.transposed()?,
            false => self.matrix(part, &[rows, cols])?,
        };
        Ok(Projection { part, matrix, bias: bias.then(|| self.bias(part, rows)).transpose()? })
    }

    /// Projections of one input, each with its rows, whether the file stores them apart or as one `stack`.
    pub fn stackable<const N: usize>(
        &mut self,
        stack: Part,
        parts: [(Part, usize); N],
        cols: usize,
        bias: bool,
    ) -> Result<[Projection; N]> {
        let rows = parts.iter().map(|(_, rows)| rows).sum();
        let stack = self.has(stack).then(|| self.projection(stack, rows, cols, bias)).transpose()?;
        let (mut found, mut end) = (Vec::new(), 0);
        for (part, rows) in parts {
            end += rows;
            found.push(match &stack {
                Some(stack) => stack.slice(part, end - rows..end)?,
                None => self.projection(part, rows, cols, bias)?,
            });
        }
        Ok(found.try_into().unwrap_or_else(|_| unreachable!("there is one projection a part")))
    }

    /// The width of the experts: the one given, or else that of their tensors.
    pub fn expert_width(&self, given: Size, max: usize) -> Result<usize> {
        let packed = Part::Experts(Side::Down);
        self.cols(given, if self.has(packed) { packed } else { Part::Expert(0, Side::Down) }, max)
    }

    /// Every expert's gate, up and down matrix, whether the file stores them apart or packed.
    pub fn experts(&mut self, count: usize, width: usize, hidden: usize) -> Result<[Vec<Matrix>; 3]> {
        let cut = |all: &Matrix, stride: usize, rows: Range<usize>| -> Result<Vec<Matrix>> {
            (0..count).map(|e| Ok(all.slice_rows(e * stride + rows.start..e * stride + rows.end)?)).collect()
        };
        let both = Part::ExpertsGateUp;
        let both = self.has(both).then(|| self.matrix(both, &[count, 2 * width, hidden])).transpose()?;
        let mut side = |side: Side, rows: usize, cols: usize| match (&both, side) {
            (Some(both), Side::Gate) => cut(both, 2 * width, 0..width),
            (Some(both), Side::Up) => cut(both, 2 * width, width..2 * width),
            _ if self.has(Part::Experts(side)) => {
                cut(&self.matrix(Part::Experts(side), &[count, rows, cols])?, rows, 0..rows)
            }
            _ => (0..count).map(|e| self.matrix(Part::Expert(e, side), &[rows, cols])).collect(),
        };
        Ok([side(Side::Gate, width, hidden)?, side(Side::Up, width, hidden)?, side(Side::Down, hidden, width)?])
    }

    fn name(&self, part: Part) -> String {
        (self.layout.name)(part, self.layer).unwrap_or_else(|| format!("{part:?} of layer {}", self.layer))
    }

    /// A stored dimension, counted from the innermost.
    fn dimension(&self, part: Part, inner: usize, max: usize) -> Result<usize> {
        let name = self.name(part);
        let shape = self.source.shape(&name).ok_or_else(|| missing(&name))?;
        let size = shape.iter().rev().nth(inner).copied().unwrap_or(1);
        ensure!((1..=max).contains(&size), "tensor {name} has a dimension of {size}, which must be from 1 to {max}");
        Ok(size)
    }

    fn matrix(&mut self, part: Part, shape: &[usize]) -> Result<Matrix> {
        let matrix = self.source.take(&self.name(part), part, shape)?.matrix()?;
        ensure!(Some(&matrix.cols()) == shape.last(), "tensor {} must have shape {shape:?}", matrix.name());
        Ok(matrix)
    }

    fn decode(&mut self, name: &str, part: Part, shape: &[usize]) -> Result<Vector> {
        let tensor = self.source.take(name, part, shape)?;
        let values = tensor.to_f32()?;
        let finite = values.iter().all(|value| value.is_finite());
        ensure!(finite, "tensor {} holds a NaN or an infinity: download or convert the model again", tensor.name());
        Ok(values.into())
    }
}
