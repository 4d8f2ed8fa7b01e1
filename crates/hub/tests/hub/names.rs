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
fn an_address_is_a_name() {
    for (address, name) in [
        ("hf.co/a/b", "a/b"),
        ("hf.co/a/b:IQ2_M", "a/b:IQ2_M"),
        ("hf.co/a/b:latest", "a/b"),
        ("huggingface.co/a/b:Q8_0@v1", "a/b:Q8_0@v1"),
        ("https://HuggingFace.co/a/b/?library=transformers#usage", "a/b"),
        ("https://huggingface.co/a/b.git", "a/b"),
        ("https://huggingface.co/a/b/tree/main", "a/b"),
        ("https://huggingface.co/a/b/tree/v1/UD-IQ1_S", "a/b:UD-IQ1_S@v1"),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F2", "a/b@refs/pr/2"),
        ("https://huggingface.co/a/b/blob/refs/pr/2/m.cmf", "a/b:m.cmf@refs/pr/2"),
        ("https://huggingface.co/a/b/blob/main/model-00001-of-00002.safetensors", "a/b"),
        ("https://huggingface.co/a/b/resolve/main/x/m%20%231.gguf?download=true", "a/b:x/m #1.gguf"),
        ("https://huggingface.co/a/b?local-app=x&show_file_info=x%2Fm.gguf", "a/b:x/m.gguf"),
        ("hf://a/b@v1/m.gguf", "a/b:m.gguf@v1"),
    ] {
        let parsed = HubName::parse(address);
        assert!(parsed.is_some() && parsed == HubName::parse(name), "{address} is {parsed:?}");
    }
    for address in [
        "hf.co/a",
        "hf.co/datasets/a",
        "https://hf.co/a/b/discussions/1",
        "https://hf.co/a/b/blob/main/%2E%2E/m.gguf",
        "https://hf.co/a/b/blob/main/%FF",
        "https://hf.co.test/a/b",
        "https://mirror.test/a/b",
    ] {
        assert_eq!(HubName::parse(address), None, "{address}");
    }
}

#[test]
fn without_a_tag_a_low_bit_repository_has_a_default() {
    for (tags, expected) in [
        (["F16", "Q2_0", "Q1_0"], "Q2_0"),
        (["F16", "PQ2_0", "Q2_0"], "PQ2_0"),
        (["IQ1_M", "IQ2_XS", "UD-IQ3_XXS"], "UD-IQ3_XXS"),
        (["Q1_0", "IQ2_M", "Q4_K_S"], "Q4_K_S"),
    ] {
        let files = tags.map(|tag| format!("m-{tag}.gguf"));
        let setup = Setup::new(&files.each_ref().map(String::as_str));
        assert!(setup.fetch("").unwrap().ends_with(format!("m-{expected}.gguf")), "{tags:?}");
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
    let cases: [(&str, &[&str]); 10] = [
        ("", &["m-Q4_K_M.gguf"]),
        (":UD-Q4_K_M", &["m-UD-Q4_K_M.gguf"]),
        (":q2_k", &["m.Q2_K.gguf"]),
        (":Q2_K_L", &["m.Q2_K_L.gguf"]),
        (":F16", &["m #1-f16.gguf"]),
        (":m-BF16.gguf", &["m-BF16.gguf"]),
        (":Q8_0", &split),
        (":Q8_0/m-Q8_0-00002-of-00002.gguf", &split),
        (":q4tp", &["m-q4tp-00001-of-00001.cmf"]),
        (":Q6_K", &["m-Q6_K.gguf"]),
    ];
    let mut files: Vec<&str> = cases.iter().flat_map(|case| case.1).copied().collect();
    files.extend(["imatrix.gguf", "mtp-m-Q4_K_M.gguf"]);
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
