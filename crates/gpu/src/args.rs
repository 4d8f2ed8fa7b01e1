//! A kernel's argument: the bytes of its template's `Args` struct, appended field by field as C lays them out.

use lowbeam_plan::{Activation, NormKind};

/// More than any `Args` struct takes, padding included: the driver copies the whole struct.
pub const ARGS_BYTES: usize = 1024;

/// A norm whose vectors are on the device.
#[derive(Clone, Copy, Debug)]
pub struct DeviceNorm {
    pub kind: NormKind,
    pub gain: u64,
    pub bias: u64,
    pub epsilon: f32,
}

impl DeviceNorm {
    /// Kernels take a bias only on the way of a layer norm, which reads the true kind from its arguments.
    pub(crate) fn way(self) -> NormKind {
        if self.bias == 0 { self.kind } else { NormKind::Layer }
    }
}

#[derive(Clone, Default)]
pub struct Args(Vec<u8>, bool);

impl Args {
    /// For WGSL, where the struct is a uniform.
    pub fn uniform() -> Self {
        Self(Vec::new(), true)
    }

    /// Marks the start or the end of a nested struct, which a uniform aligns to 16 bytes.
    pub(crate) fn nested(mut self) -> Self {
        self.0.resize(self.0.len().next_multiple_of(if self.1 { 16 } else { 8 }), 0);
        self
    }

    /// Pointers and other 64-bit fields; 0 is null.
    pub fn addresses<const N: usize>(mut self, addresses: [u64; N]) -> Self {
        self.0.resize(self.0.len().next_multiple_of(8), 0);
        self.0.extend(addresses.into_iter().flat_map(u64::to_le_bytes));
        self
    }

    pub fn counts<const N: usize>(mut self, counts: [usize; N]) -> Self {
        self.0.extend(counts.into_iter().flat_map(|count| u32::try_from(count).unwrap_or(u32::MAX).to_le_bytes()));
        self
    }

    pub fn float(mut self, x: f32) -> Self {
        self.0.extend(x.to_le_bytes());
        self
    }

    pub(crate) fn norm(self, norm: Option<DeviceNorm>) -> Self {
        let (gain, bias, kind, epsilon) =
            norm.map_or((0, 0, 0, 0.0), |norm| (norm.gain, norm.bias, 1 + norm.kind as usize, norm.epsilon));
        self.nested().addresses([gain, bias]).counts([kind]).float(epsilon).nested()
    }

    pub fn activation(self, activation: Option<Activation>) -> Self {
        let (kind, constant) = activation_code(activation);
        self.counts([kind]).float(constant)
    }

    pub fn finish(mut self) -> Vec<u8> {
        assert!(self.0.len() <= ARGS_BYTES);
        self.0.resize(ARGS_BYTES, 0);
        self.0
    }
}

/// Its kind, as `common.cuh` numbers them, and its constant.
pub fn activation_code(activation: Option<Activation>) -> (usize, f32) {
    match activation {
        None => (0, 0.0),
        Some(Activation::Silu) => (1, 0.0),
        Some(Activation::GeluTanh) => (2, 0.0),
        Some(Activation::GeluErf) => (3, 0.0),
        Some(Activation::Sigmoid) => (4, 0.0),
        Some(Activation::Softcap(c)) => (5, c),
        Some(Activation::Scale(c)) => (6, c),
    }
}
