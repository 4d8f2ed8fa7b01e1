use crate::*;
use half::f16;
use lowbeam_place::half::Form;
use lowbeam_place::{Assisted, Split, arrange};
use lowbeam_plan::{Backend, Error, Step};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

/// Any warning fails the test: the main device would otherwise hide a faulty engine.
fn assisted(main: Member, second: Member) -> Assisted {
    Assisted::new(main, second, Arc::new(|warning| panic!("{warning}")))
}

fn of(backend: impl Backend + Send + Sync + 'static) -> Member {
    Member::new("main", Arc::new(backend))
}

#[test]
fn chunks_on_two_engines_change_no_bit() {
    for main in [cpu(), of(Split::in_turn(vec![cpu(), cpu()]))] {
        let both = assisted(main, cpu());
        each_case(&["fused Q4_0", "experts [Q4tp]", "model", "skills of both"], |case| {
            case.check_invariance(&[cpu().backend.as_ref(), &both])
        });
    }
}

/// The fused cases include activations near 300,000.
#[test]
fn a_unit_of_f16_matches_the_reference_and_cannot_overflow() {
    for form in [Form::F16, Form::Int8] {
        let both = assisted(cpu(), unit::sound(form).0);
        each_case(&["fused"], |case| case.check(&both).map(drop));
    }
}

#[test]
fn every_fixture_gives_its_record_with_a_prefill_device() {
    each_fixture(&[""], |fixture, plan, tolerance| {
        for form in [Form::F16, Form::Int8] {
            let (second, unit) = unit::sound(form);
            fixture.check(plan, &assisted(cpu(), second), tolerance);
            assert!(
                unit.products.load(Relaxed) > 20 || fixture.path.to_string_lossy().contains("blr"),
                "{:?}",
                fixture.path
            );
        }
    });
}

#[test]
fn a_gpu_is_a_second_engine_or_has_one() {
    let Some(gpu) = gpu() else { return };
    each_fixture(KINDS, |fixture, plan, tolerance| {
        fixture.check(plan, &assisted(cpu(), gpu.clone()), tolerance);
        fixture.check(plan, &assisted(gpu.clone(), unit::sound(Form::F16).0), tolerance);
    });
    each_case(&["fused f16 f16 f16", "fused q4tp q4tp"], |case| {
        case.check_briefly(&assisted(cpu(), gpu.clone())).map(drop)
    });
    each_fixture(&["hf/qwen3_moe_sharded"], |fixture, plan, tolerance| {
        let split =
            arrange(plan, CAPACITY, vec![gpu.clone(), cpu()], &Wishes { experts_on_host: true, ..WISHES }).unwrap();
        let hosts = split.on_host();
        fixture.check(plan, &assisted(of(split), gpu.clone()).only(hosts), tolerance);
    });
}

#[test]
fn work_that_fails_in_mid_prompt_is_done_again_and_reported_once() {
    type Fault = fn(&mut [f16]) -> Result<()>;
    let faults: [(Fault, &str); 2] = [
        (|_| Err(Error::new("it is on fire")), "failed, so cpu does its work from now on: it is on fire"),
        (
            |out| {
                out[0] = f16::INFINITY;
                Ok(())
            },
            "not finite",
        ),
    ];
    each_fixture(&[""], |fixture, plan, tolerance| {
        // Those of the trial, and then of a whole prompt.
        let (second, unit) = unit::sound(Form::F16);
        assisted(cpu(), second.clone()).compile(plan, CAPACITY).unwrap();
        let trial = unit.products.swap(0, Relaxed);
        fixture.check(plan, &assisted(cpu(), second), tolerance);
        let middle = (trial + unit.products.load(Relaxed)) / 2;
        for (fault, words) in faults.into_iter().filter(|_| middle > trial) {
            let second =
                unit::new(Form::F16, Box::new(move |number, out| if number < middle { Ok(()) } else { fault(out) })).0;
            let warnings = Arc::new(Mutex::new(Vec::new()));
            let heard = warnings.clone();
            let both =
                Assisted::new(cpu(), second, Arc::new(move |warning| heard.lock().unwrap().push(warning.to_owned())));
            fixture.check(plan, &both, tolerance);
            let warnings = warnings.lock().unwrap();
            assert!(warnings.len() == 1 && warnings[0].contains(words), "{:?}: {warnings:?}", fixture.path);
        }
    });
}

#[test]
fn an_engine_that_is_wrong_or_slow_is_not_used() {
    let plan = lowbeam_models::random_tiny("llama", lowbeam_codec::Codec::F16).unwrap().plan;
    let wrong = || {
        assisted(
            cpu(),
            unit::new(
                Form::F16,
                Box::new(|_, out| {
                    out.reverse();
                    Ok(())
                }),
            )
            .0,
        )
    };
    let error = wrong().compile(&plan, CAPACITY).err().unwrap().to_string();
    assert!(error.starts_with("unit cannot be the prefill device: its results differ"), "{error}");
    let dawdle = Box::new(|_, _: &mut [f16]| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        Ok(())
    });
    for (both, words) in
        [(wrong(), "its results differ"), (assisted(cpu(), unit::new(Form::F16, dawdle).0), "it is no faster")]
    {
        let both = both.optional(true);
        let (mut executor, mut step) = (both.compile(&plan, CAPACITY).unwrap(), Step::default());
        assert!(both.describe().contains(&format!("no prefill on unit, since {words}")), "{}", both.describe());
        step.push(&[1; 200], 0, [&[0, 1, 2, 3]; 2], 0, 1);
        executor.start_profile().unwrap();
        executor.submit(&step).unwrap();
        assert!(executor.take_profile().unwrap().iter().all(|interval| !interval.lane.starts_with("unit")));
    }
}
