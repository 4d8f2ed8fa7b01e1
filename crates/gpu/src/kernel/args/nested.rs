//! The structs and enums that the kernels' arguments contain.

use super::declare::{Address, DeviceType, Language, Type, device_enum, device_struct};
use crate::kernel::spec::MAX_PARTS;
use lowbeam_plan::{Activation, NormKind};

device_enum! {
    pub enum NormCode {
        None as "NO_NORM",
        Rms as "RMS",
        Layer as "LAYER",
    }

    pub enum ActivationCode {
        None as "NO_ACTIVATION",
        Silu as "SILU",
        GeluTanh as "GELU_TANH",
        GeluErf as "GELU_ERF",
        Sigmoid as "SIGMOID",
        Softcap as "SOFTCAP",
        Scale as "SCALE",
        AtLeast as "AT_LEAST",
        AtMost as "AT_MOST",
        Softplus as "SOFTPLUS",
        ReluSquared as "RELU_SQUARED",
    }

    /// Which row of its input the elementwise kernel reads for each row that it writes.
    pub enum Gather {
        /// The same row.
        None as "GATHER_NONE",
        /// The row of that output.
        Outputs as "GATHER_OUTPUTS",
        /// The row that follows from the span's `mtp_hidden_row`.
        MtpHidden as "GATHER_MTP_HIDDEN",
    }
}

device_struct! {
    /// Where the batch metadata is. The arguments of every kernel of a step begin with this.
    pub struct BatchArgs as "Batch" {
        /// The start of the metadata: the counts, and then the rows.
        words: Address as "const u32*",
        spans: Address as "const Span*",
        /// The row of each output.
        outputs: Address as "const u32*",
        /// When profiling, where a CUDA kernel notes the time at which its inputs were ready.
        timestamp: Address as "u64*",
    }

    /// A norm whose vectors are on the device. The default is no norm.
    pub struct NormArgs as "Norm" {
        weight: Address as "const float*",
        bias: Address as "const float*",
        kind: NormCode,
        epsilon: f32,
    }

    /// An activation function. The default is none.
    pub struct ActivationArgs as "Activation" {
        kind: ActivationCode,
        /// The cap of a softcap, or the factor of a scaling.
        constant: f32,
    }

    /// One projection of a matmul's launch. Its result is `activation(y + bias) · times + plus`. In a pair, as in
    /// SwiGLU, the second matrix's result takes the place of `times`.
    pub struct PartArgs as "Part" {
        /// The handle of each matrix: its address, with the index of its layout in the low byte. In a MoE layer each is
        /// the address of a table with a handle for each expert. The second is 0 unless the part is a pair.
        matrices: [u64; 2],
        /// What LoRA adapters add to each matrix's result.
        addends: [Address; 2] as "const float*",
        bias: Address as "const float*",
        times: Address as "const float*",
        plus: Address as "const float*",
        out: Address as "float*",
        rows: usize,
        cols: usize,
        /// The numbers in a row of the addends, `times`, `plus` and `out`.
        stride: usize,
        /// The chunk at which its input begins. With two inputs, the second matrix's follows the first's.
        first_chunk: usize,
        /// The first of the launch's blocks that work on this part.
        first_block: usize,
        blocks: usize,
        activation: ActivationArgs,
    }

    /// A causal convolution that CUDA's GEMV applies to the one row that its first part makes.
    pub struct FusedConvArgs as "Convolution" {
        weights: Address as "const float*",
        out: Address as "float*",
        /// The offset in bytes of this layer's state within a slot.
        state_start: u64,
        activation: ActivationArgs,
    }

    /// Queries, keys or values on their way into attention, with the norm and the RoPE that they still need.
    pub struct HeadSourceArgs as "HeadSource" {
        x: Address as "const float*",
        /// Unless it is null, `x` has only the numbers of each head that RoPE rotates, and this has the others.
        tail: Address as "const float*" where Cuda,
        /// The RoPE cos and sin, as `[row][rotated pair]`.
        cos_sin: Address as "const float2*",
        norm: NormArgs,
    }

    /// One layer's KV cache.
    pub struct KvCacheArgs as "KvCache" {
        /// The offset in bytes of this layer within a page.
        start: u64 where Cuda,
        /// The bytes that a page takes in this layer's own buffer.
        page_bytes: u64 where Wgsl,
        kv_heads: usize,
        /// Whether the layer uses the block table of sliding-window attention.
        windowed: bool,
    }

    /// The LoRA adapters of one projection, or of its `up`.
    pub struct LoraSideArgs as "Side" {
        /// Where its addends go.
        out: Address as "float*",
        /// The index of its first matrix in a skill's table of adapters. Those of further experts follow.
        entry: usize,
        /// The rows of each matrix.
        rows: usize,
    }
}

/// The parts of a matmul's launch.
#[derive(Clone, Copy, Debug)]
pub struct Parts(pub [PartArgs; MAX_PARTS]);

impl Default for Parts {
    /// An unused part begins past every block, so that no block finds it.
    fn default() -> Self {
        Self([PartArgs { first_block: usize::MAX, ..PartArgs::default() }; MAX_PARTS])
    }
}

impl DeviceType for Parts {
    const TYPE: Type = Type::Array { item: &PartArgs::TYPE, len: MAX_PARTS, wgsl_len: Some("PARTS") };

    fn write(&self, bytes: &mut [u8], language: Language) {
        self.0.write(bytes, language);
    }
}

impl From<NormKind> for NormCode {
    fn from(kind: NormKind) -> Self {
        match kind {
            NormKind::Rms => Self::Rms,
            NormKind::Layer => Self::Layer,
        }
    }
}

impl NormArgs {
    /// The kind of norm that a kernel must be compiled for. Only the code for LayerNorm adds a bias, and it reads the
    /// true kind from its arguments.
    pub(crate) fn compiled_kind(&self) -> Option<NormKind> {
        match self.kind {
            NormCode::None => None,
            NormCode::Rms if self.bias == 0 => Some(NormKind::Rms),
            NormCode::Rms | NormCode::Layer => Some(NormKind::Layer),
        }
    }
}

impl From<Option<Activation>> for ActivationArgs {
    fn from(activation: Option<Activation>) -> Self {
        let plain = |kind| Self { kind, constant: 0.0 };
        match activation {
            None => plain(ActivationCode::None),
            Some(Activation::Silu) => plain(ActivationCode::Silu),
            Some(Activation::GeluTanh) => plain(ActivationCode::GeluTanh),
            Some(Activation::GeluErf) => plain(ActivationCode::GeluErf),
            Some(Activation::Sigmoid) => plain(ActivationCode::Sigmoid),
            Some(Activation::Softplus) => plain(ActivationCode::Softplus),
            Some(Activation::ReluSquared) => plain(ActivationCode::ReluSquared),
            Some(Activation::Softcap(constant)) => Self { kind: ActivationCode::Softcap, constant },
            Some(Activation::Scale(constant)) => Self { kind: ActivationCode::Scale, constant },
            Some(Activation::AtLeast(constant)) => Self { kind: ActivationCode::AtLeast, constant },
            Some(Activation::AtMost(constant)) => Self { kind: ActivationCode::AtMost, constant },
        }
    }
}
