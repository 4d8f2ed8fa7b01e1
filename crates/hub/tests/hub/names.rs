//! Which files a name selects.

use std::fs;

use lowbeam_hub::HubName;

use crate::{COMMIT, MODEL_FILES, Setup, assert_refused, content};

/// The files of the hub that have reached the snapshot.
fn downloaded(setup: &Setup) -> Vec<String> {
    let snapshot = setup.path("snapshots").join(COMMIT);
    setup.mock.state().files.keys().filter(|file| snapshot.join(file).exists()).cloned().collect()
}

#[test]
fn names_are_told_from_paths() {
    for name in ["a/b", "A-1/b_2.5", "a/b:Q4_K_M", "a/b@v1", "a/b:x/y.gguf@refs/pr/1", "a/b.gguf:Q8_0"] {
        assert_eq!(HubName::parse(name).unwrap().to_string(), name);
    }
    assert_eq!(HubName::parse("a/b@v1:Q8_0"), HubName::parse("a/b:Q8_0@v1"));
    let paths = ["", "a", "a/", "/a", "./a", "../a", "~/a", "a/b/c", "a/b.gguf", "C:/a", "a b/c", "a--b/c"];
    for name in paths.into_iter().chain(["a/b:", "a/b@", "a/b@../c", "a/b@/c", "a/b:c:d"]) {
        assert_eq!(HubName::parse(name), None, "{name}");
    }
}

#[test]
fn safetensors_come_first_and_alone() {
    let others = ["README.md", "onnx/config.json", "consolidated.safetensors", "pytorch_model.bin", "m-Q4_K_M.gguf"];
    let setup = Setup::new(&[&MODEL_FILES[..], &others, &["chat_template.jinja"]].concat());
    setup.fetch("").unwrap();
    assert_eq!(downloaded(&setup), ["chat_template.jinja", "config.json", "model.safetensors", "tokenizer.json"]);
    setup.fetch(":Q4_K_M").unwrap();
    assert_eq!(setup.cached_names(), ["owner/name", "owner/name:Q4_K_M"]);
}

#[test]
fn shards_are_those_of_the_index() {
    const INDEX: &str = "model.safetensors.index.json";
    let setup = Setup::new(&["config.json", "a.safetensors", "b.safetensors", "stale.safetensors"]);
    let index = |last| format!(r#"{{"weight_map": {{"x": "a.safetensors", "y": "{last}"}}}}"#).into_bytes();
    setup.mock.state().files.insert(INDEX.into(), index("../b.safetensors"));
    assert_refused(setup.fetch(""), "../b.safetensors");
    setup.mock.state().files.insert(INDEX.into(), index("b.safetensors"));
    let folder = setup.fetch("").unwrap();
    assert_eq!(downloaded(&setup), ["a.safetensors", "b.safetensors", "config.json", INDEX]);
    fs::remove_file(folder.join("b.safetensors")).unwrap();
    assert_refused(setup.fetch_offline(""), "lacks b.safetensors");
}

#[test]
fn a_tag_picks_one_model_with_all_its_parts() {
    let split = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
    let cases: [(&str, &[&str]); 9] = [
        ("", &["m-Q4_K_M.gguf"]),
        (":UD-Q4_K_M", &["m-UD-Q4_K_M.gguf"]),
        (":q2_k", &["m.Q2_K.gguf"]),
        (":Q2_K_L", &["m.Q2_K_L.gguf"]),
        (":F16", &["m #1-f16.gguf"]),
        (":m-BF16.gguf", &["m-BF16.gguf"]),
        (":Q8_0", &split),
        (":q4tp", &["m-q4tp-00001-of-00001.cmf"]),
        (":Q6_K", &["m-Q6_K.gguf"]),
    ];
    let mut files: Vec<&str> = cases.iter().flat_map(|case| case.1).copied().collect();
    files.extend(["mmproj-F16.gguf", "mtp-m-Q4_K_M.gguf"]);
    files.extend(["config.json", "m-Q6_K-00001-of-00001.gguf", "m-Q5_0-00001-of-00002.gguf"]);
    for (tag, expected) in cases {
        let setup = Setup::new(&files);
        let path = setup.fetch(tag).unwrap();
        assert_eq!(fs::read(&path).unwrap(), content(expected[0]));
        assert_eq!(downloaded(&setup), expected);
        let [name] = &setup.cached_names()[..] else { panic!("{tag} is not listed once") };
        assert_eq!(setup.fetch_offline(name.strip_prefix("owner/name").unwrap()).unwrap(), path);
    }
    assert_refused(Setup::new(&files).fetch(":Q5_0"), "m-Q5_0-00002-of-00002.gguf is missing");
}

#[test]
fn an_unclear_name_lists_the_choices() {
    let setup = Setup::new(&["m-1B-Q4_0.gguf", "m-3B-Q4_0.gguf", "m-3B-Q2_K.gguf"]);
    for tag in ["", ":Q4_0", ":Q9"] {
        assert_refused(setup.fetch(tag), ":1B-Q4_0 :Q2_K :3B-Q4_0");
    }
    assert!(Setup::new(&["only.cmf"]).fetch("").unwrap().ends_with("only.cmf"));
    assert_refused(Setup::new(&MODEL_FILES).fetch(":Q4_0"), "leave the tag out");
    assert_refused(Setup::new(&["config.json", "pytorch_model.bin"]).fetch(""), "no GGUF or CMF");
}
