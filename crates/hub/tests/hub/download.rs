//! Downloads through faults of the network, and from a hub that cannot be trusted.

use std::{fs, thread, time::Duration};

use crate::{
    FILE_BYTES, MODEL_FILES, Setup, WEIGHTS, assert_refused, blob_path, content,
    mock::{
        Fault::{self, *},
        Server,
    },
    name,
};

#[track_caller]
fn assert_whole(setup: &Setup) {
    let folder = setup.fetch("").unwrap();
    assert!(MODEL_FILES.iter().all(|file| fs::read(folder.join(file)).unwrap() == content(file)));
    assert_eq!(fs::read_dir(setup.path("blobs")).unwrap().count(), MODEL_FILES.len());
}

#[test]
fn faults_are_survived_and_downloads_resume() {
    // Each case has the faults of successive requests, and the offsets that the requests must ask for.
    let cases: [(&[Fault], &[usize]); 7] = [
        (&[], &[0]),
        (&[CutHalfway], &[0, 20_000]),
        (&[CutHalfway, IgnoreRange], &[0, 20_000]),
        (&[CutHalfway, RefuseRange], &[0, 20_000, 0]),
        (&[CutHalfway, ChangeByte], &[0, 20_000, 0]),
        (&[Status(503), Status(429)], &[0, 0, 0]),
        (&[CutHalfway; 6], &[0, 20_000, 30_000, 35_000, 37_500, 38_750, 39_375]),
    ];
    for (faults, offsets) in cases {
        for redirects in [true, false] {
            let setup = Setup::new(&MODEL_FILES);
            setup.mock.state().faults.extend(faults);
            setup.mock.state().redirects = redirects;
            assert_whole(&setup);
            assert_eq!(setup.mock.offsets(), offsets);
        }
    }
}

#[test]
fn a_very_large_file_comes_in_ranges() {
    let cases: [(&[Fault], &[usize]); 4] = [
        (&[], &[0, 15_000, 30_000]),
        (&[CutHalfway, Status(503)], &[0, 7_500, 7_500, 22_500, 37_500]),
        (&[CutHalfway, IgnoreRange], &[0, 7_500]),
        (&[ChangeByte; 3], &[0, 15_000, 30_000, 0, 15_000, 30_000]),
    ];
    for (faults, offsets) in cases {
        let mut setup = Setup::new(&MODEL_FILES);
        setup.options.max_range_bytes = 15_000;
        setup.mock.state().faults.extend(faults);
        assert_whole(&setup);
        assert_eq!(setup.mock.offsets(), offsets);
        for request in setup.mock.state().requests.iter().filter(|request| request.offset.is_some()) {
            assert!(request.last.unwrap_or(FILE_BYTES - 1) - request.offset.unwrap() < 15_000);
        }
    }
}

#[test]
fn a_rate_limit_is_waited_out_only_if_it_ends_soon() {
    for header in ["ratelimit: \"resolvers\";r=0;t=280", "retry-after: 280"] {
        let setup = Setup::new(&MODEL_FILES);
        setup.mock.state().faults.extend([Limited(header), Limited("retry-after: 0")]);
        assert_refused(setup.fetch(""), "try again in 280 seconds");
        assert_whole(&setup);
        assert_eq!(setup.mock.offsets(), [0; 3]);
    }
}

#[test]
fn a_silent_server_times_out() {
    let mut setup = Setup::new(&MODEL_FILES);
    setup.options.timeout = Duration::from_secs(2);
    setup.mock.state().faults.push_back(Stall);
    assert_whole(&setup);
    assert_eq!(setup.mock.offsets(), [0, FILE_BYTES / 2]);
}

#[test]
fn a_changed_byte_never_gets_the_final_name() {
    let setup = Setup::new(&MODEL_FILES);
    setup.mock.state().faults.extend([ChangeByte; 2]);
    assert_refused(setup.fetch(""), "model.safetensors did not match its hash");
    assert!(!setup.path(&blob_path(WEIGHTS)).exists() && setup.cached_names().is_empty());
    assert_whole(&setup);

    let small = Setup::new(&MODEL_FILES);
    small.mock.state().etag = Some("a".repeat(40));
    assert_refused(small.fetch(""), "config.json did not match its hash");
}

#[test]
fn retries_end_and_the_next_pull_resumes() {
    let setup = Setup::new(&MODEL_FILES);
    setup.mock.state().faults.extend([CutHalfway, Status(500), Status(500), Status(500), Status(500)]);
    assert_refused(setup.fetch(""), "(5 attempts)");
    assert!(!setup.path(&blob_path(WEIGHTS)).exists() && setup.fetch_offline("").is_err());
    assert_whole(&setup);
    assert_eq!(setup.mock.offsets().last(), Some(&(FILE_BYTES / 2)));
}

#[test]
fn what_a_killed_pull_left_is_used_if_it_is_right() {
    let whole = content(WEIGHTS);
    // Each case has the leftover, and the offsets that the requests must ask for.
    let cases: [(&[u8], &[usize]); 4] =
        [(&whole[..123], &[123]), (&whole, &[]), (b"wrong", &[5, 0]), (&whole.repeat(2), &[0])];
    for (leftover, offsets) in cases {
        let setup = Setup::new(&MODEL_FILES);
        setup.write(&format!("{}.incomplete", blob_path(WEIGHTS)), leftover);
        assert_whole(&setup);
        assert_eq!(setup.mock.offsets(), offsets);
    }
}

#[test]
fn nothing_looks_complete_before_the_end() {
    let setup = Setup::new(&MODEL_FILES);
    let mut seen = Vec::new();
    let mut watch = |progress: lowbeam_hub::Progress| {
        assert!(setup.fetch_offline("").is_err() && !setup.path(&blob_path(progress.file)).exists());
        seen.push((progress.file.to_owned(), progress.done, progress.total));
    };
    setup.hub().fetch(&name(""), &mut watch).unwrap();
    assert_eq!(seen.last(), Some(&(WEIGHTS.into(), FILE_BYTES as u64, FILE_BYTES as u64)));
}

#[test]
fn concurrent_pulls_download_once() {
    let setup = Setup::new(&MODEL_FILES);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_whole(&setup));
        }
    });
    assert_eq!(setup.mock.offsets(), [0]);
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let mut setup = Setup::new(&MODEL_FILES);
    setup.options.token = Some("sesame".into());
    assert_whole(&setup);
    assert_eq!(setup.mock.offsets(), [0]);
    for request in &setup.mock.state().requests {
        assert_eq!(request.token.as_deref(), (request.server == Server::Hub).then_some("sesame"));
    }
    setup.options.token = Some("a\r\nb".into());
    assert_refused(setup.hub().pull(&name(""), &mut |_| {}), "token");
}

#[test]
fn refusals_name_the_remedy() {
    let mut setup = Setup::new(&MODEL_FILES);
    assert_refused(setup.fetch("2"), "needs HF_TOKEN");
    assert_refused(setup.fetch("@v9"), "no such revision");
    assert_eq!(setup.mock.state().requests.len(), 2);
    assert_refused(setup.fetch_offline(""), "HF_HUB_OFFLINE");
    setup.options.endpoint = "not an address".into();
    assert_refused(setup.fetch(""), "HF_ENDPOINT");
}

#[test]
fn nothing_that_the_hub_says_leaves_the_cache() {
    for file in ["../../../../a.gguf", "/a.gguf", "b/../a.gguf", "..\\a.gguf", "c:a.gguf", "a\n.gguf"] {
        let setup = Setup::new(&[file]);
        assert_refused(setup.fetch(""), "not safe");
        assert_eq!(fs::read_dir(setup.folder.path()).unwrap().count(), 0);
    }
    let setup = Setup::new(&MODEL_FILES);
    setup.mock.state().etag = Some("../../../a".into());
    assert_refused(setup.fetch(""), "hash and size");
    setup.mock.state().commit = "../../../a".into();
    assert_refused(setup.fetch(""), "a commit");
    assert_eq!(fs::read_dir(setup.folder.path()).unwrap().count(), 0);
}

#[test]
fn a_lora_comes_as_a_folder_of_its_two_files() {
    let setup = Setup::new(&["adapter_config.json", "adapter_model.safetensors", "training_args.bin"]);
    let folder = setup.fetch("").unwrap();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    assert_eq!(setup.fetch_offline("").unwrap(), folder);
}

#[test]
fn an_encoder_comes_with_its_modules() {
    let wanted =
        ["config.json", "model.safetensors", "modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"];
    let unwanted = ["onnx/config.json", "2_Dense/pytorch_model.bin"];
    let folder_has = |setup: &Setup, file: &str| setup.fetch("").unwrap().join(file).exists();
    let setup = Setup::new(&[&wanted[..], &unwanted].concat());
    assert!(wanted.iter().all(|file| folder_has(&setup, file)));
    assert!(!unwanted.iter().any(|file| folder_has(&setup, file)));
}
