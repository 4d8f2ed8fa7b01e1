//! What an adapter offers the kernels, and the profiles that hold it to what another kind of GPU would.

use lowbeam_plan::{Error, Result};
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// A kind of GPU whose kernels any adapter can be made to take, as far as it can run them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Profile {
    /// Apple silicon through Metal: matrices of 8 × 8, and no packed dot products.
    Apple,
    /// RDNA 3 and later through Vulkan: matrices of 16 × 16, and subgroups of 32 or 64.
    Amd,
    /// Xe and Arc through Vulkan, whose matrices are not square and so cannot be used. Subgroups are of 8 to 32.
    Intel,
    /// The adapter itself, without its cooperative matrices.
    NoMatrices,
}

/// The features and limits by which kernels are chosen.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Offer {
    pub max_threads: usize,
    pub shared_bytes: usize,
    pub subgroup_sizes: RangeInclusive<usize>,
    /// The sides of its square cooperative matrices of f16 with f32 sums, the best first.
    pub matrix_sides: Vec<usize>,
    pub has_native_dots: bool,
}

impl Profile {
    pub const ALL: [Self; 4] = [Self::Apple, Self::Amd, Self::Intel, Self::NoMatrices];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Apple => "apple",
            Self::Amd => "amd",
            Self::Intel => "intel",
            Self::NoMatrices => "no-matrices",
        }
    }

    /// What is left of a real adapter's offer under this profile.
    pub(crate) fn restrict(self, real: Offer) -> Offer {
        // The subgroup sizes are those that wgpu reports. All three have 32 KiB of shared memory, at least on Windows.
        let (subgroup_sizes, matrix_side, has_native_dots) = match self {
            Self::Apple => (4..=64, Some(8), false),
            Self::Amd => (32..=64, Some(16), true),
            Self::Intel => (8..=32, None, true),
            Self::NoMatrices => return Offer { matrix_sides: Vec::new(), ..real },
        };
        // The kernels must also be right for the subgroups that will run them.
        let min_subgroup_size = *subgroup_sizes.start().min(real.subgroup_sizes.start());
        let max_subgroup_size = *subgroup_sizes.end().max(real.subgroup_sizes.end());
        let matrix_sides = match matrix_side {
            Some(side) if real.matrix_sides.contains(&side) => vec![side],
            // The same kernel with the other side is the nearest that this adapter can run.
            Some(_) => real.matrix_sides,
            None => Vec::new(),
        };
        Offer {
            max_threads: real.max_threads.min(1024),
            shared_bytes: real.shared_bytes.min(32 << 10),
            subgroup_sizes: min_subgroup_size..=max_subgroup_size,
            matrix_sides,
            // Every adapter can run these, since wgpu emulates them where it must.
            has_native_dots,
        }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Profile {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|profile| profile.name() == name).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::new(format!("{name:?} is not a wgpu profile: choose one of {names}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_back_and_others_are_refused() {
        assert!(Profile::ALL.into_iter().all(|profile| profile.to_string().parse::<Profile>().unwrap() == profile));
        assert!("arm".parse::<Profile>().unwrap_err().cause().contains("apple, amd, intel, no-matrices"));
    }

    #[test]
    fn a_profile_takes_its_own_kernels_as_far_as_the_adapter_can_run_them() {
        let nvidia = Offer {
            max_threads: 1024,
            shared_bytes: 48 << 10,
            subgroup_sizes: 32..=32,
            matrix_sides: vec![16],
            has_native_dots: true,
        };
        let as_apple =
            Offer { shared_bytes: 32 << 10, subgroup_sizes: 4..=64, has_native_dots: false, ..nvidia.clone() };
        assert_eq!(Profile::Apple.restrict(nvidia.clone()), as_apple);
        assert_eq!(Profile::NoMatrices.restrict(nvidia.clone()), Offer { matrix_sides: vec![], ..nvidia.clone() });
        assert!(Profile::Intel.restrict(nvidia.clone()).matrix_sides.is_empty());

        let narrow = Offer { subgroup_sizes: 8..=8, matrix_sides: vec![16, 8], ..nvidia };
        assert_eq!(Profile::Apple.restrict(narrow.clone()).matrix_sides, [8]);
        assert_eq!(Profile::Amd.restrict(narrow).subgroup_sizes, 8..=64);
    }
}
