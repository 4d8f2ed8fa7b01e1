//! What the cache offers without the hub, whichever client filled it, and the variables that say where it is.

use std::fs;

use lowbeam_hub::{CachedModel, Options};

use crate::{COMMIT, FILE_BYTES, MODEL_FILES, Setup, WEIGHTS, assert_refused, blob_path, content, name};

#[test]
fn a_cached_model_needs_no_network_until_it_is_pulled() {
    let setup = Setup::new(&MODEL_FILES);
    assert!(setup.cached_names().is_empty());
    let path = setup.fetch("").unwrap();
    assert_eq!(path, setup.path("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(setup.path("refs/main")).unwrap(), COMMIT);
    let listed = CachedModel { name: "owner/name".into(), bytes: 3 * FILE_BYTES as u64, path: path.clone() };
    assert_eq!(setup.hub().list().unwrap(), [listed]);

    let newer = "2".repeat(40);
    setup.mock.state().commit = newer.clone();
    setup.mock.state().files.insert("config.json".into(), Vec::new());
    setup.mock.state().requests.clear();
    assert_eq!(setup.fetch("").unwrap(), path);
    assert!(setup.mock.state().requests.is_empty());

    let pulled = setup.hub().pull(&name(""), &mut |_| {}).unwrap();
    assert!(pulled.ends_with(newer) && fs::read(pulled.join("config.json")).unwrap().is_empty());
    assert!(setup.mock.offsets().is_empty(), "the weights are shared");
    assert_eq!(setup.fetch_offline("").unwrap(), pulled);
    assert_eq!(setup.fetch_offline(&format!("@{COMMIT}")).unwrap(), path);
    assert_eq!(setup.cached_names(), ["owner/name".into(), format!("owner/name@{COMMIT}")]);
}

#[test]
fn revisions_have_their_own_refs() {
    let setup = Setup::new(&MODEL_FILES);
    assert_eq!(setup.fetch("@refs/pr/1").unwrap(), setup.fetch_offline("@refs/pr/1").unwrap());
    assert_eq!(setup.cached_names(), ["owner/name@refs/pr/1"]);
    assert_refused(setup.fetch_offline(""), "not in the cache");
}

#[test]
fn a_lost_file_is_fetched_again() {
    let setup = Setup::new(&MODEL_FILES);
    let path = setup.fetch("").unwrap().join("tokenizer.json");
    fs::remove_file(&path).unwrap();
    assert_refused(setup.fetch_offline(""), "lacks tokenizer.json");
    setup.fetch("").unwrap();
    assert_eq!(fs::read(path).unwrap(), content("tokenizer.json"));
}

#[test]
fn another_clients_snapshot_counts_once_it_is_known_to_be_whole() {
    for by_tree in [false, true] {
        let setup = Setup::new(&MODEL_FILES);
        setup.write("refs/main", COMMIT);
        for file in MODEL_FILES {
            setup.write(&format!("snapshots/{COMMIT}/{file}"), content(file));
        }
        assert_refused(setup.fetch_offline(""), "lacks generation_config.json");
        if by_tree {
            let files = r#"{"config.json": {}, "tokenizer.json": {}, "model.safetensors": {}, "README.md": {}}"#;
            setup.write(&format!("trees/{COMMIT}.json"), format!(r#"{{"format_version": 1, "files": {files}}}"#));
        } else {
            for file in
                ["chat_template.jinja", "generation_config.json", "special_tokens_map.json", "tokenizer_config.json"]
            {
                setup.write(&format!(".no_exist/{COMMIT}/{file}"), "");
            }
        }
        assert_eq!(setup.fetch_offline("").unwrap(), setup.path("snapshots").join(COMMIT));
    }
}

#[test]
fn what_from_pretrained_cached_is_used_where_the_hub_cannot_be_asked() {
    let cached = [&MODEL_FILES[..], &["generation_config.json", "tokenizer_config.json"]].concat();
    let setup = Setup::new(&[&cached[..], &["chat_template.jinja"]].concat());
    let snapshot = setup.path("snapshots").join(COMMIT);
    setup.write("refs/main", COMMIT);
    for file in &cached {
        setup.write(&format!("snapshots/{COMMIT}/{file}"), content(file));
    }
    assert_eq!(setup.fetch_offline("").unwrap(), snapshot);
    assert_eq!(setup.cached_names(), ["owner/name"]);

    let files = std::mem::take(&mut setup.mock.state().files);
    assert!(setup.hub().pull(&name(""), &mut |_| {}).is_err());
    assert_eq!(setup.fetch("").unwrap(), snapshot);
    setup.mock.state().files = files;
    assert!(setup.fetch("").unwrap().join("chat_template.jinja").is_file());
}

#[test]
fn blobs_are_verified_by_their_names() {
    let setup = Setup::new(&MODEL_FILES);
    let folder = setup.fetch("").unwrap();
    for file in [WEIGHTS, "config.json"] {
        let path = if cfg!(unix) { folder.join(file) } else { setup.path(&blob_path(file)) };
        assert_eq!(lowbeam_hub::verify_cached(&path).unwrap(), Some(()));
        setup.write(&blob_path(file), content("other"));
        assert_refused(lowbeam_hub::verify_cached(&path), "does not match its hash");
    }
    assert_eq!(lowbeam_hub::verify_cached(&setup.path("refs/main")).unwrap(), None);
    // What `git hash-object` gives for this content.
    setup.write("blobs/ce013625030ba8dba906f756967f9e9ca394464a", "hello\n");
    let known = lowbeam_hub::verify_cached(&setup.path("blobs/ce013625030ba8dba906f756967f9e9ca394464a"));
    assert_eq!(known.unwrap(), Some(()));
}

#[test]
fn variables_have_the_precedence_of_huggingface_hub() {
    let home = tempfile::tempdir().unwrap();
    let read = |set: &[(&str, &str)]| {
        let variable = |name: &str| set.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        Options::from_variables(variable, Some(home.path().into()))
    };
    let set = [("XDG_CACHE_HOME", "~/x"), ("HF_HOME", "~/h"), ("HF_HUB_CACHE", "~/c")];
    for (count, cache) in [".cache/huggingface/hub", "x/huggingface/hub", "h/hub", "c"].iter().enumerate() {
        assert_eq!(read(&set[..count]).unwrap().cache, home.path().join(cache));
    }
    fs::write(home.path().join("token"), "\u{feff}saved\r\n\r\n").unwrap();
    assert_eq!(read(&[("HF_HOME", "~"), ("HF_TOKEN", "")]).unwrap().token.unwrap(), "saved");
    assert_eq!(read(&[("HF_HOME", "~"), ("HF_TOKEN", "set")]).unwrap().token.unwrap(), "set");
    assert!(read(&[("HF_HUB_OFFLINE", "True")]).unwrap().offline);
    assert!(!read(&[("HF_HUB_OFFLINE", "0")]).unwrap().offline);
    assert_eq!(read(&[("HF_HOME", "~"), ("HUGGING_FACE_HUB_TOKEN", "old")]).unwrap().token.unwrap(), "old");
    assert_eq!(read(&[("HF_HOME", "~"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).unwrap().token, None);
    assert!(read(&[("TRANSFORMERS_OFFLINE", "1")]).unwrap().offline);
    assert_eq!(read(&[("HF_ENDPOINT", "http://mirror")]).unwrap().endpoint, "http://mirror");
    assert_eq!(read(&[("HF_HUB_ETAG_TIMEOUT", "99999")]).unwrap().timeout.as_secs(), 600);
    assert_refused(read(&[("HF_HUB_DOWNLOAD_TIMEOUT", "soon")]), "HF_HUB_DOWNLOAD_TIMEOUT");
    assert_refused(Options::from_variables(|_| None, None), "HF_HOME");
}
