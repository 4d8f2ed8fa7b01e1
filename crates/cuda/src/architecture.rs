//! Which set of kernels a GPU takes. A set is named after the first SM architecture that it is for.
//!
//! | Set | Cards | Adds |
//! | --- | --- | --- |
//! | 75 | Turing | |
//! | 80 | Ampere, Ada | `cp.async`, larger `mma` shapes, TF32 |
//! | 90 | Hopper | programmatic dependent launch (PDL), `wgmma`, the binary `mma` |
//! | 100 | Blackwell and later | PDL only, since those cards dropped the other two |

/// The sets that a card of this compute capability can run, with its own last. It is at least 7.5.
pub fn runnable_sets(capability: u32) -> &'static [u32] {
    match capability {
        ..80 => &[75],
        80..90 => &[75, 80],
        90 => &[75, 80, 100, 90],
        _ => &[75, 80, 100],
    }
}

/// The most shared memory that a block has on the smallest cards that take a set.
pub fn least_shared_bytes(set: u32) -> usize {
    match set {
        75 => 64 << 10,
        90 => 227 << 10,
        _ => 99 << 10,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use lowbeam_gpu::kernel::Target;

    #[test]
    fn each_card_gets_the_instructions_that_it_has() {
        for capability in [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121] {
            let profile_of = |&set: &u32| Target::cuda(set, 60, least_shared_bytes(set)).profile();
            let profiles: Vec<_> = runnable_sets(capability).iter().map(profile_of).collect();
            let own = profiles.last().unwrap();
            assert_eq!(own.has_async_copy, capability >= 80, "{capability}");
            assert_eq!(own.has_pdl, capability >= 90, "{capability}");
            assert_eq!(own.has_wgmma, capability == 90, "{capability}");
            for other in &profiles {
                assert!(other.has_async_copy <= own.has_async_copy, "{capability}");
                assert!(other.has_pdl <= own.has_pdl && other.has_wgmma <= own.has_wgmma, "{capability}");
            }
            let runs_blackwells = profiles.iter().any(|profile| profile.has_pdl && !profile.has_wgmma);
            assert_eq!(runs_blackwells, capability >= 90, "{capability}");
        }
    }
}
