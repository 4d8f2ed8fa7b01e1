//! Which GPU is taken when some are slow or faulty, and what is remembered of them.

use super::mock::{Fault, MockDevice, MockMachine, auto, discrete, faulty, integrated, on};
use crate::device::{
    Device, DeviceSettings, Placement,
    chooser::Purpose,
    machine::{Machine, ThisMachine},
};
use crate::{WgpuProfile, error::ErrorKind};
use lowbeam_codec::Codec;
use lowbeam_diagnostics::check::Verdict;
use std::fs;

const MODEL: &str = "qwen3-0.6b";
const HOST_MEGABYTES: usize = 16_000;

/// Each fault, and the words in which the user hears of it.
const FAULTS: [(Fault, &str); 4] = [
    (Fault::DoesNotOpen, "NVRTC is too old"),
    (Fault::WrongResults, "(linear: an error of 1): update its driver"),
    (Fault::NoMemoryForCheck, "(out of memory): try again"),
    (Fault::KernelDoesNotCompile, "a kernel does not compile"),
];

fn chosen_by_auto(machine: &MockMachine) -> String {
    machine.load(MODEL, &auto()).unwrap().description
}

#[test]
fn auto_goes_from_cuda_to_wgpu_to_the_cpu_and_says_why() {
    for (fault, words) in FAULTS {
        let second_works = MockMachine::new(HOST_MEGABYTES, [faulty("cuda:0", fault), discrete("wgpu:0", 8000)]);
        let none_works = MockMachine::new(HOST_MEGABYTES, [faulty("cuda:0", fault), faulty("wgpu:0", fault)]);
        for (machine, taken, passed_over) in
            [(second_works, "wgpu:0", &["cuda:0"][..]), (none_works, "cpu", &["cuda:0", "wgpu:0"])]
        {
            let placed = machine.load(MODEL, &auto()).unwrap();
            assert_eq!(placed.description, taken);
            assert_eq!(placed.notes.len(), passed_over.len());
            for (note, gpu) in placed.notes.iter().zip(passed_over) {
                assert!(
                    note.starts_with(&format!("passed over a GPU, because {gpu}")) && note.contains(words),
                    "{note}"
                );
            }
        }
    }
}

#[test]
fn a_named_device_fails_with_the_cause() {
    for (fault, words) in FAULTS {
        let machine = MockMachine::new(HOST_MEGABYTES, [faulty("cuda:0", fault), discrete("wgpu:0", 8000)]);
        let as_prefill_device = Placement { prefill: Some("cuda".parse().unwrap()).into(), ..on("cpu", &[]) };
        for placement in [on("cuda", &[]), on("wgpu,cuda", &[]), as_prefill_device] {
            let error = machine.load(MODEL, &placement).err().unwrap().to_string();
            assert!(error.contains("cuda:0") && error.contains(words), "{error}");
        }
    }
}

#[test]
fn a_faulty_card_takes_no_overflow_and_hides_no_sound_one() {
    let gpus = [faulty("cuda:0", Fault::DoesNotOpen), discrete("cuda:1", 4000), faulty("cuda:2", Fault::WrongResults)];
    let placed = MockMachine::new(HOST_MEGABYTES, gpus).load("qwen3-8b", &auto()).unwrap();
    assert!(placed.description.starts_with("cuda:1 with") && !placed.description.contains("cuda:2"));
    assert_eq!(placed.notes.len(), 2, "{:?}", placed.notes);
}

#[test]
fn a_card_without_tensor_cores_goes_through_wgpu_if_it_can() {
    let gtx_16 = MockDevice { emulates_tensor_cores: true, ..discrete("cuda:0", 5000) };
    for (adapter, taken) in [
        (discrete("wgpu:0", 5000), "wgpu:0"),
        (integrated("wgpu:0", 5000, 2.0), "cuda:0"),
        (faulty("wgpu:0", Fault::WrongResults), "cuda:0"),
        (faulty("wgpu:0", Fault::KernelDoesNotCompile), "cuda:0"),
    ] {
        assert_eq!(chosen_by_auto(&MockMachine::new(HOST_MEGABYTES, [gtx_16.clone(), adapter])), taken);
    }
}

#[test]
fn a_wgpu_profile_turns_auto_to_wgpu_and_is_never_ignored() {
    let machine = MockMachine::new(HOST_MEGABYTES, [discrete("cuda:0", 8000), discrete("wgpu:0", 8000)]);
    let settings = DeviceSettings { wgpu_profile: Some(WgpuProfile::Apple), ..DeviceSettings::default() };
    let open = |placement| machine.open_set(&placement, settings, Purpose::RunModel);
    assert_eq!(open(auto()).unwrap().first_member().backend.describe(), "wgpu:0");
    assert_eq!(open(on("cuda", &[])).err().unwrap().kind(), ErrorKind::InvalidOption);
}

#[test]
fn if_the_cpu_fails_too_the_error_has_both_causes() {
    let mut machine = MockMachine::new(HOST_MEGABYTES, [faulty("cuda:0", Fault::KernelDoesNotCompile)]);
    machine.cpu.fault = Some(Fault::KernelDoesNotCompile);
    let error = machine.load(MODEL, &auto()).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Model);
    assert!(error.to_string().contains("on cpu; before that, cuda:0 could not load the model"), "{error}");
}

#[test]
fn an_integrated_gpu_is_timed_once_and_taken_only_if_it_is_faster() {
    for (speed, taken) in [(1.5, "wgpu:0"), (0.6, "cpu")] {
        let machine = MockMachine::new(HOST_MEGABYTES, [integrated("wgpu:0", 8000, speed)]);
        assert_eq!(chosen_by_auto(&machine), taken);
        assert_eq!(machine.take_log(), "check wgpu:0, time wgpu:0, time cpu");
        let again = machine.load(MODEL, &auto()).unwrap();
        assert_eq!(again.description, taken);
        assert_eq!(again.notes.concat().contains("0.60 times the CPU's speed"), speed < 1.0);
        assert_eq!(machine.load(MODEL, &on("wgpu", &[])).unwrap().description, "wgpu:0");
        assert_eq!(machine.take_log(), "");
    }
}

/// The mocks only state their speeds, so this runs the measurement itself.
#[test]
fn a_real_device_can_be_timed() {
    let cpu = ThisMachine.open(Device::Cpu, DeviceSettings::default()).unwrap();
    let seconds = ThisMachine.request_seconds(&cpu).unwrap();
    assert!(seconds.is_normal() && seconds > 0.0, "{seconds}");
}

#[test]
fn a_verdict_is_remembered_for_one_driver_and_one_choice_of_kernels() {
    let mut machine = MockMachine::new(HOST_MEGABYTES, [faulty("wgpu:0", Fault::WrongResults)]);
    assert_eq!(chosen_by_auto(&machine), "cpu");
    assert_eq!(machine.take_log(), "check wgpu:0");
    machine.gpus[0].fault = None;
    assert_eq!(chosen_by_auto(&machine), "cpu");
    assert_eq!(machine.take_log(), "");

    machine.gpus[0].driver = "2";
    for log in ["check wgpu:0", ""] {
        assert_eq!(chosen_by_auto(&machine), "wgpu:0");
        assert_eq!(machine.take_log(), log);
    }
    let deterministic = DeviceSettings { deterministic: true, ..DeviceSettings::default() };
    machine.open_set(&auto(), deterministic, Purpose::RunModel).unwrap();
    assert_eq!(machine.take_log(), "check wgpu:0");
}

#[test]
fn each_further_format_of_weights_is_checked_once_and_rules_out_only_its_models() {
    let machine = MockMachine::new(HOST_MEGABYTES, [faulty("cuda:0", Fault::WrongGrids)]);
    let chosen = |codec, shape| machine.load_in(codec, shape, &auto()).unwrap().description;
    assert_eq!([chosen(Codec::Q1_0, MODEL), chosen(Codec::Q1_0, MODEL)], ["cuda:0"; 2]);
    assert_eq!(machine.take_log(), "check cuda:0, check Q1_0 on cuda:0");
    assert_eq!(chosen(Codec::Q1_0, "qwen3-8b-hadamard"), "cuda:0");
    assert_eq!(machine.take_log(), "check a Hadamard basis on cuda:0");

    let placed = machine.load_in(Codec::Iq2S, MODEL, &auto()).unwrap();
    assert_eq!(placed.description, "cpu");
    assert!(placed.notes.concat().contains("wrong result (linear IQ2_S"), "{:?}", placed.notes);
    let error = machine.load_in(Codec::Iq2S, MODEL, &on("cuda", &[])).err().unwrap();
    assert!(error.to_string().starts_with("cuda:0 cannot run these weights"), "{error}");
    assert_eq!(chosen(Codec::Q4_0, MODEL), "cuda:0");
}

#[test]
fn a_check_that_could_not_run_is_not_remembered() {
    let mut machine = MockMachine::new(HOST_MEGABYTES, [faulty("wgpu:0", Fault::NoMemoryForCheck)]);
    assert_eq!(chosen_by_auto(&machine), "cpu");
    machine.gpus[0].fault = None;
    assert_eq!(chosen_by_auto(&machine), "wgpu:0");
    assert_eq!(machine.take_log(), "check wgpu:0, check wgpu:0");
}

#[test]
fn a_damaged_or_unwritable_record_only_means_checking_again() {
    let machine = MockMachine::new(HOST_MEGABYTES, [discrete("wgpu:0", 8000)]);
    let folder = machine.records_folder();
    chosen_by_auto(&machine);
    for entry in fs::read_dir(&folder).unwrap() {
        fs::write(entry.unwrap().path(), [7; 100]).unwrap();
    }
    assert_eq!([chosen_by_auto(&machine), chosen_by_auto(&machine)], ["wgpu:0"; 2]);
    assert_eq!(machine.take_log(), "check wgpu:0, check wgpu:0");

    fs::remove_dir_all(&folder).unwrap();
    fs::write(&folder, "a file in the folder's place").unwrap();
    for _ in 0..2 {
        let placed = machine.load(MODEL, &auto()).unwrap();
        assert_eq!(placed.description, "wgpu:0");
        assert!(placed.notes[0].contains("XDG_CACHE_HOME"), "{:?}", placed.notes);
        assert_eq!(machine.take_log(), "check wgpu:0");
    }
}

#[test]
fn the_check_command_opens_a_refused_gpu_and_renews_its_record() {
    let machine = MockMachine::new(HOST_MEGABYTES, [faulty("wgpu:0", Fault::WrongResults)]);
    let check = |placement: Placement, verdict: Verdict| {
        machine.open_set(&placement, DeviceSettings::default(), Purpose::Examine).unwrap().remember(&verdict);
        chosen_by_auto(&machine)
    };
    assert_eq!(chosen_by_auto(&machine), "cpu");
    assert_eq!(check(auto(), Verdict::Unfinished("out of memory".into())), "cpu");
    assert_eq!(check(auto(), Verdict::Passed), "wgpu:0");
    // Either device may be to blame.
    assert_eq!(check(on("wgpu,cpu", &[]), Verdict::Wrong("linear".into())), "wgpu:0");
    assert_eq!(check(on("wgpu", &[]), Verdict::Wrong("linear".into())), "cpu");
    assert_eq!(machine.take_log(), "check wgpu:0");
}
