//! A multi-token prediction head gives what PyTorch does.

use crate::common::{assert_close, json, root};
use lowbeam_codec::Codec;
use lowbeam_format::{Checkpoint, CmfHeader, CmfWriter};
use lowbeam_models::{build_with_head, export};
use lowbeam_plan::{Backend, Capacity, Step, reference::Reference};
use serde_json::{Value, from_value};
use std::path::Path;

fn floats(list: &Value) -> Vec<f32> {
    from_value(list.clone()).unwrap()
}

/// Writes a checkpoint's export as it is, with no quantisation.
fn write_cmf(source: &Path, path: &Path) {
    let exported = export(&Checkpoint::open(source).unwrap()).unwrap();
    let provenance = serde_json::json!({});
    let header = CmfHeader { arch: &exported.arch, codec: Codec::Bf16, provenance, text: &Default::default() };
    let mut writer = CmfWriter::create(path, header, exported.tensors.iter().map(|(tensor, _)| tensor.name())).unwrap();
    for (tensor, _) in &exported.tensors {
        writer.add(tensor).unwrap();
    }
    writer.finish().unwrap();
}

#[test]
fn the_head_gives_the_recorded_logits_in_every_format() {
    assert_recorded_logits("draft_head/qwen3_5_mtp");
}

#[test]
fn so_does_a_head_that_is_stored_as_a_last_layer() {
    assert_recorded_logits("draft_head/glm4_moe_mtp");
    assert_recorded_logits("draft_head/glm4_moe_lite_mtp");
}

#[test]
fn so_does_a_head_with_several_streams() {
    assert_recorded_logits("draft_head/qwen4_mtp");
}

fn assert_recorded_logits(name: &str) {
    let of_model = json(&format!("{name}/expected.json"));
    let of_head = json(&format!("{name}-head.json"));
    let prompt: Vec<u32> = from_value(of_model["input_ids"].clone()).unwrap();
    let first_token: u32 = from_value(of_model["greedy_ids"][0].clone()).unwrap();

    let folder = root().join(name);
    let gguf = root().join(format!("{name}-bf16.gguf"));
    let scratch = tempfile::tempdir().unwrap();
    let cmf_of_folder = scratch.path().join("of_folder.cmf");
    let cmf_of_gguf = scratch.path().join("of_gguf.cmf");
    write_cmf(&folder, &cmf_of_folder);
    write_cmf(&gguf, &cmf_of_gguf);

    for path in [folder, gguf, cmf_of_folder, cmf_of_gguf] {
        let what = path.display().to_string();
        let plan = build_with_head(&Checkpoint::open(&path).unwrap()).unwrap().unwrap().plan;
        let capacity = Capacity { rows: 128, outputs: 128, context: 128, pages: 2, window_pages: 0, slots: 1 };
        let mut executor = Reference.compile(&plan, capacity).unwrap();
        let mut run = |drafting, tokens: &[u32], position, hidden_row| {
            let mut step = Step { drafting, ..Step::default() };
            step.push(tokens, position, [&[0, 1], &[]], 0, tokens.len()).mtp_hidden_row = hidden_row;
            let ticket = executor.submit(&step).unwrap();
            executor.wait(ticket).unwrap().chunks(plan.output_width()).map(<[f32]>::to_vec).collect::<Vec<_>>()
        };
        assert_close(&what, run(false, &prompt, 0, 0).last().unwrap(), &floats(&of_model["last_logits"]));

        // The head first follows the prompt, shifted by a token, and then two draft tokens of its own.
        let mut rows = run(true, &[&prompt[1..], &[first_token]].concat(), 0, 0);
        for hidden_row in [prompt.len() - 1, 0] {
            let best = (0..).zip(&rows[rows.len() - 1]).max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0;
            rows.extend(run(true, &[best], rows.len(), hidden_row));
        }
        let sums: Vec<_> = rows.iter().map(|row| row.iter().map(|logit| logit.exp()).sum::<f32>().ln()).collect();
        assert_close(&what, &sums, &floats(&of_head["logsumexp"]));
        let drafts: Vec<f32> = of_head["drafts"].as_array().unwrap().iter().flat_map(floats).collect();
        assert_close(&what, &rows[prompt.len() - 1..].concat(), &drafts);
    }
}
