//! A main device with a prefill device beside it.

use crate::mock_unit::MockUnit;
use crate::support::*;
use half::f16;
use lowbeam_codec::Codec;
use lowbeam_place::f16_matmul::WeightFormat;
use lowbeam_place::{Assisted, Member, Split};
use lowbeam_plan::{Backend, Error, Result, Step};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const FORMATS: [WeightFormat; 2] = [WeightFormat::F16, WeightFormat::Int8];

/// Any warning fails the test, since the main device would otherwise hide a faulty prefill device.
fn assisted(main: Member, prefill: Member) -> Assisted {
    Assisted::new(main, prefill, Arc::new(|warning| panic!("{warning}")))
}

fn as_main_device(split: Split) -> Member {
    Member::new("main", Arc::new(split))
}

#[test]
fn chunks_on_two_devices_change_no_bit() {
    for main in [cpu(), as_main_device(Split::in_turn(vec![cpu(), cpu()]))] {
        let both = assisted(main, cpu());
        let chosen = ["fused Q4_0", "experts [Q4tp]", "model", "skills of both", "unfused model qwen3_moe", "named"];
        let chosen = [&chosen[..], &["images in", "images seen whole"]].concat();
        each_case(&chosen, |case| case.check_invariance(&[cpu().backend.as_ref(), &both]));
    }
}

/// The fused cases include activations near 300,000.
#[test]
fn a_unit_of_f16_matches_the_reference_and_cannot_overflow() {
    for format in FORMATS {
        let both = assisted(cpu(), MockUnit::sound(format).member());
        each_case(&["fused", "unfused block with"], |case| case.check(&both));
    }
}

#[test]
fn every_fixture_gives_its_record_with_a_prefill_device() {
    each_fixture(ALL_FIXTURES, |fixture, plan, tolerance| {
        for format in FORMATS {
            let unit = MockUnit::sound(format);
            fixture.check(plan, &assisted(cpu(), unit.member()), tolerance);
            let has_blr = fixture.path.to_string_lossy().contains("blr");
            // This one has a single layer, of which the unit gets only the attention's projections.
            let is_tiny = fixture.path.ends_with("qwen3_moe-NVFP4.gguf");
            assert!(unit.matmul_count() > if is_tiny { 8 } else { 20 } || has_blr, "{:?}", fixture.path);
        }
    });
}

#[test]
fn a_gpu_is_a_prefill_device_or_has_one() {
    let Some(gpu) = gpu() else { return };
    each_fixture(GPU_FIXTURES, |fixture, plan, tolerance| {
        fixture.check(plan, &assisted(cpu(), gpu.clone()), tolerance);
        fixture.check(plan, &assisted(gpu.clone(), MockUnit::sound(WeightFormat::F16).member()), tolerance);
    });
    each_case(&["fused f16 f16 f16", "fused q4tp q4tp"], |case| case.check_briefly(&assisted(cpu(), gpu.clone())));
    each_fixture(&["hf/qwen3_moe_sharded"], |fixture, plan, tolerance| {
        let split = experts_on_cpu(plan, &gpu);
        let cpu_stages = split.on_host();
        fixture.check(plan, &assisted(as_main_device(split), gpu.clone()).only(cpu_stages), tolerance);
    });
}

#[test]
fn work_that_fails_in_mid_prompt_is_done_again_and_reported_once() {
    type Fault = fn(&mut [f16]) -> Result<()>;
    let fail: Fault = |_| Err(Error::new("it is on fire"));
    let overflow: Fault = |results| {
        results[0] = f16::INFINITY;
        Ok(())
    };
    let faults = [(fail, "failed, so cpu does its work from now on: it is on fire"), (overflow, "not finite")];

    each_fixture(ALL_FIXTURES, |fixture, plan, tolerance| {
        let trial_only = MockUnit::sound(WeightFormat::F16);
        assisted(cpu(), trial_only.member()).compile(plan, CAPACITY).unwrap();
        let trial_and_prompt = MockUnit::sound(WeightFormat::F16);
        fixture.check(plan, &assisted(cpu(), trial_and_prompt.member()), tolerance);
        let mid_prompt = (trial_only.matmul_count() + trial_and_prompt.matmul_count()) / 2;
        if mid_prompt <= trial_only.matmul_count() {
            // The unit takes no part of this model.
            return;
        }

        for (fault, expected_words) in faults {
            let unit =
                MockUnit::faulty(move |number, results| if number < mid_prompt { Ok(()) } else { fault(results) });
            let warnings = Arc::new(Mutex::new(Vec::new()));
            let sink = warnings.clone();
            let warn = Arc::new(move |warning: &str| sink.lock().unwrap().push(warning.to_owned()));
            fixture.check(plan, &Assisted::new(cpu(), unit.member(), warn), tolerance);
            let warnings = warnings.lock().unwrap();
            assert!(warnings.len() == 1 && warnings[0].contains(expected_words), "{:?}: {warnings:?}", fixture.path);
        }
    });
}

#[test]
fn a_prefill_device_that_is_wrong_or_slow_is_not_used() {
    let plan = lowbeam_models::random_tiny("llama", Codec::F16).unwrap().plan;
    let wrong = MockUnit::faulty(|_, results| {
        results.reverse();
        Ok(())
    });
    let slow = MockUnit::faulty(|_, _| {
        std::thread::sleep(Duration::from_millis(100));
        Ok(())
    });

    let error = assisted(cpu(), wrong.member()).compile(&plan, CAPACITY).err().unwrap().to_string();
    assert!(error.starts_with("unit cannot be the prefill device: its results differ"), "{error}");

    for (unit, cause) in [(wrong, "its results differ"), (slow, "it is no faster")] {
        let both = assisted(cpu(), unit.member()).optional(true);
        let mut executor = both.compile(&plan, CAPACITY).unwrap();
        assert!(both.describe().contains(&format!("no prefill on unit, since {cause}")), "{}", both.describe());

        let mut prompt = Step::default();
        prompt.push(&[1; 200], 0, [&[0, 1, 2, 3]; 2], 0, 1);
        executor.start_profile().unwrap();
        executor.submit(&prompt).unwrap();
        assert!(executor.take_profile().unwrap().iter().all(|interval| !interval.lane.starts_with("unit")));
    }
}
