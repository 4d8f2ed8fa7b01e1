//! The kernels that other GPUs would get. A few cases reach each of their paths, and `scripts/check_profiles` runs all.

use crate::conformance::{ALL, assert_cases_match, assert_fixtures_match, like_hardware};
use crate::skip;
use crate::support::open;
use lowbeam_plan::Backend;
use lowbeam_wgpu::{Options, Profile};
use std::collections::HashSet;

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

/// A profile changes only the matmuls. Each case reaches the GEMV and the GEMMs, and the cases of the four tests
/// together have each kind of weights, pairs and experts.
fn assert_matmuls_match(profile: Profile, words: &[&str]) {
    assert_cases_match(options_for(profile), words);
    assert_fixtures_match(options_for(profile), &["qwen3-q4tp"]);
}

#[test]
fn matmuls_match_as_apple() {
    assert_matmuls_match(Profile::Apple, &["linear Q6_K 37", "experts [Q4tp]"]);
    assert_cases_match(like_hardware(options_for(Profile::Apple)), SCHEDULED_CASES);
}

#[test]
fn matmuls_match_as_amd() {
    assert_matmuls_match(Profile::Amd, &["linear f16 37"]);
}

#[test]
fn matmuls_match_as_intel() {
    assert_matmuls_match(Profile::Intel, &["linear Q6_K 37", "linear trellis2.5 unrotated", "experts [Q4tp]"]);
}

#[test]
fn matmuls_match_with_no_matrices() {
    assert_matmuls_match(Profile::NoMatrices, &["linear f16 37"]);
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
