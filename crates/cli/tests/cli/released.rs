//! The files that earlier releases wrote, in `tests/released`, still give the results that they gave then.

use crate::support::*;

#[test]
fn what_each_release_wrote_gives_its_results() {
    let releases = Vec::from_iter(files_in(&fixture("../released")).into_iter().filter(|path| path.is_dir()));
    assert!(!releases.is_empty());
    for folder in releases {
        for record in read_json(&folder.join("expected.json")).as_array().unwrap() {
            let (scratch, name) = (Scratch::new(), |key: &str| record[key].as_str());
            let model = scratch.unpack_from(&folder, name("model").unwrap());
            let skill = name("skill_file").map(|file| scratch.unpack_from(&folder, file));
            let skill = skill.or(name("skill").map(Into::into));
            let mut command = logits(&model, record, &["--device", "reference"]);
            command.args(skill.iter().flat_map(|skill| ["--skill".as_ref(), skill.as_os_str()]));
            assert!(relative_error(&command.json(), record) < 1e-4, "{command:?}");

            lowbeam("verify", &model, &[]).succeeds();
            let messages = scratch.write("messages.json", r#"[{"role": "user", "content": "Hello"}]"#);
            assert_eq!(
                lowbeam("tokenize", &model, &["--messages", &messages]).json()["input_ids"],
                record["input_ids"]
            );
        }
    }
}
