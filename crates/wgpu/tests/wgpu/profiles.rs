//! The kernels that other GPUs would get. A few cases reach each of their paths, and `scripts/check_profiles` runs all.

use crate::conformance::{ALL, assert_cases_match, assert_fixtures_match, like_hardware};
use crate::skip;
use crate::support::open;
use lowbeam_plan::Backend;
use lowbeam_wgpu::{Options, Profile};
use std::collections::HashSet;

/// A profile changes the matmuls: both the GEMV and the GEMM, for each kind of weights, for pairs and for experts.
const MATMUL_CASES: &[&str] = &["linear Q4_0 37", "linear Q6_K 37", "linear f16 37", "fused Q4_0", "experts [Q4tp]"];
/// These take a real GPU's schedules, which the profile's shared memory limits.
const SCHEDULED_CASES: &[&str] = &["linear Q4_0 130"];

fn options_for(profile: Profile) -> Options {
    Options { profile: Some(profile), ..Options::default() }
}

#[test]
fn each_profile_says_which_path_it_takes() {
    let Some(plain) = open(Options::default()) else { return };
    let has_matrices = plain.report().matrix_side.is_some();
    if plain.report().matrix_shapes.is_empty() {
        skip::for_tool("the adapter has no cooperative matrices; lavapipe has them from version 26 on");
    }
    let mut identities = HashSet::from([plain.identity()]);
    for profile in Profile::ALL {
        let wgpu = open(options_for(profile)).unwrap();
        let expected_path = match profile {
            Profile::Apple | Profile::Amd if has_matrices => "cooperative matrices",
            Profile::Apple => "tiled, floats",
            Profile::NoMatrices if !plain.report().packed_dot_products => "tiled, floats",
            _ => "tiled, packed integers",
        };
        let report = serde_json::to_value(wgpu.report()).unwrap();
        assert_eq!(report["matmul_path"], expected_path);
        assert_eq!(report["profile"], profile.name());
        assert_eq!(wgpu.describe().contains("cooperative matrices"), expected_path == "cooperative matrices");
        assert!(identities.insert(wgpu.identity()));
    }
}

#[test]
fn the_matmuls_of_each_profile_match() {
    for profile in Profile::ALL {
        assert_cases_match(options_for(profile), MATMUL_CASES);
        assert_cases_match(like_hardware(options_for(profile)), SCHEDULED_CASES);
        assert_fixtures_match(options_for(profile), &["qwen3_moe-q4tp"]);
    }
}

fn assert_everything_matches(profile: Profile) {
    assert_cases_match(options_for(profile), ALL);
    assert_fixtures_match(options_for(profile), ALL);
    assert_cases_match(Options { like_hardware: true, ..options_for(profile) }, SCHEDULED_CASES);
}

#[test]
#[ignore = "slow: run scripts/check_profiles"]
fn everything_matches_as_apple() {
    assert_everything_matches(Profile::Apple);
}

#[test]
#[ignore = "slow: run scripts/check_profiles"]
fn everything_matches_as_amd() {
    assert_everything_matches(Profile::Amd);
}

#[test]
#[ignore = "slow: run scripts/check_profiles"]
fn everything_matches_as_intel() {
    assert_everything_matches(Profile::Intel);
}

#[test]
#[ignore = "slow: run scripts/check_profiles"]
fn everything_matches_with_no_matrices() {
    assert_everything_matches(Profile::NoMatrices);
}
