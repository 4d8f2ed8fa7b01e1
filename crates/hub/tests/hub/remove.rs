//! Removing models from the cache: what goes, and what must stay.

use std::fs;

use crate::{COMMIT, FILE_BYTES, MODEL_FILES, Setup, WEIGHTS, assert_refused, blob_path, content, name};

const NEXT_COMMIT: &str = "2222222222222222222222222222222222222222";
const SMALL: &str = "m-Q4_K_M.gguf";
const PARTS: [&str; 2] = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];

/// Removes `owner/name` with this ending, and returns how many files' worth of bytes that freed.
fn remove(setup: &Setup, ending: &str) -> u64 {
    setup.hub().remove(&name(ending)).unwrap().freed_bytes / FILE_BYTES as u64
}

#[test]
fn a_name_takes_its_own_files_and_the_last_model_takes_the_folder() {
    let setup = Setup::new(&[&MODEL_FILES[..], &[SMALL], &PARTS].concat());
    for ending in ["", ":Q4_K_M", ":Q8_0"] {
        setup.fetch(ending).unwrap();
    }
    setup.write(&format!(".no_exist/{COMMIT}/added_tokens.json"), "");
    assert_eq!(remove(&setup, ""), 3);
    assert_eq!(setup.cached_names(), ["owner/name:Q4_K_M", "owner/name:Q8_0"]);
    assert_refused(setup.hub().remove(&name("")), "the cache has owner/name:Q");

    let removal = setup.hub().remove(&name(":q8_0")).unwrap();
    assert_eq!((removal.name.as_str(), removal.freed_bytes), ("owner/name:Q8_0", 2 * FILE_BYTES as u64));
    assert_eq!(removal.remaining_bytes / FILE_BYTES as u64, 1);
    assert_eq!(fs::read(setup.fetch_offline(":Q4_K_M").unwrap()).unwrap(), content(SMALL));
    assert_eq!(remove(&setup, ":Q4_K_M"), 1);
    assert!(!setup.path("").exists());
    assert_refused(setup.hub().remove(&name(":Q4_K_M")), "not downloaded");
}

#[test]
fn a_blob_goes_with_the_last_revision_that_has_it() {
    let setup = Setup::new(&MODEL_FILES);
    setup.fetch("").unwrap();
    setup.mock.state().commit = NEXT_COMMIT.into();
    setup.mock.state().files.insert("config.json".into(), content("another config"));
    setup.hub().pull(&name(""), &mut |_| {}).unwrap();

    assert_eq!(remove(&setup, ""), 1);
    let older = format!("@{COMMIT}");
    assert_eq!(setup.cached_names(), [format!("owner/name{older}")]);
    assert_eq!(fs::read(setup.fetch_offline(&older).unwrap().join(WEIGHTS)).unwrap(), content(WEIGHTS));
    // `huggingface_hub` takes a ref with no snapshot for a damaged cache.
    assert!(!setup.path("refs/main").exists());
    assert_eq!(remove(&setup, &older), 3);
}

#[test]
fn other_files_stay_until_the_whole_repository_is_removed() {
    let setup = Setup::new(&[SMALL]);
    setup.fetch("").unwrap();
    let others = [format!("{}.incomplete", blob_path("half")), format!("snapshots/{COMMIT}/pytorch_model.bin")];
    for other in &others {
        setup.write(other, content(other));
    }
    assert_eq!(remove(&setup, ""), 1);
    assert!(others.iter().all(|other| setup.path(other).exists()) && setup.path("refs/main").exists());
    assert_refused(setup.hub().remove(&name("")), "--all owner/name");
    assert_refused(setup.hub().remove_repository(&name(":Q4_K_M")), "every tag");
    assert_eq!(setup.hub().remove_repository(&name("")).unwrap().freed_bytes / FILE_BYTES as u64, 2);
    assert!(!setup.path("").exists());
}

#[cfg(unix)]
#[test]
fn a_hard_link_takes_its_blob_and_counts_once() {
    let setup = Setup::new(&[SMALL]);
    let file = setup.fetch("").unwrap();
    fs::remove_file(&file).unwrap();
    fs::hard_link(setup.path(&blob_path(SMALL)), &file).unwrap();
    setup.write(&blob_path("as long"), content("as long"));
    assert_eq!(remove(&setup, ""), 1);
    assert!(!setup.path(&blob_path(SMALL)).exists() && setup.path(&blob_path("as long")).exists());
}

#[cfg(unix)]
#[test]
fn what_is_linked_into_the_cache_from_elsewhere_stays() {
    let snapshot = format!("snapshots/{COMMIT}");
    for moved in [blob_path(SMALL), "blobs".into(), format!("{snapshot}/{SMALL}"), snapshot.clone()] {
        for is_whole_repository in [false, true] {
            let setup = Setup::new(&[SMALL]);
            setup.fetch("").unwrap();
            let users_folder = setup.folder.path().join("mine");
            let is_folder = setup.path(&moved).is_dir();
            let file_name = if moved == "blobs" { blob_path(SMALL).replace("blobs/", "") } else { SMALL.into() };
            let users_file = users_folder.join(file_name);
            fs::create_dir(&users_folder).unwrap();
            fs::write(&users_file, content(SMALL)).unwrap();
            fs::rename(setup.path(&moved), setup.folder.path().join("discarded")).unwrap();
            let target = if is_folder { &users_folder } else { &users_file };
            std::os::unix::fs::symlink(target, setup.path(&moved)).unwrap();

            if is_whole_repository {
                setup.hub().remove_repository(&name("")).unwrap();
            } else if moved == snapshot {
                assert_refused(setup.hub().remove(&name("")), "links out of the cache");
            } else {
                assert_eq!(remove(&setup, ""), 0, "{moved}");
            }
            assert_eq!(fs::read(&users_file).unwrap(), content(SMALL), "{moved}");
        }
    }
}
