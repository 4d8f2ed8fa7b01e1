//! A multi-token prediction head gives what PyTorch does.

use crate::common::{assert_close, json, root};
use lowbeam_format::{Checkpoint, CmfHeader, CmfWriter};
use lowbeam_models::{build_with_head, export};
use lowbeam_plan::{Backend, Capacity, Step, reference::Reference};
use serde_json::{Value, from_value};

fn floats(list: &Value) -> Vec<f32> {
    from_value(list.clone()).unwrap()
}

#[test]
fn the_head_gives_the_recorded_logits_in_every_format() {
    let (own, expected) = (json("draft_head/qwen3_5_mtp/expected.json"), json("draft_head/expected.json"));
    let [folder, gguf] = ["qwen3_5_mtp", "qwen3_5_mtp-bf16.gguf"].map(|name| root().join("draft_head").join(name));
    let scratch = tempfile::tempdir().unwrap();
    let (cmf, exported) = (scratch.path().join("head.cmf"), export(&Checkpoint::open(&folder).unwrap()).unwrap());
    let (codec, provenance) = (lowbeam_codec::Codec::Bf16, serde_json::json!({}));
    let header = CmfHeader { arch: &exported.arch, codec, provenance, text: &Default::default() };
    let mut writer = CmfWriter::create(&cmf, header, exported.tensors.iter().map(|own| own.0.name())).unwrap();
    exported.tensors.iter().for_each(|(tensor, _)| writer.add(tensor).unwrap());
    writer.finish().unwrap();

    let ids = |key: &str| from_value::<Vec<u32>>(own[key].clone()).unwrap();
    for path in [folder, gguf, cmf] {
        let plan = build_with_head(&Checkpoint::open(&path).unwrap()).unwrap().unwrap().plan;
        let capacity = Capacity { rows: 128, outputs: 128, context: 128, pages: 2, window_pages: 0, slots: 1 };
        let mut executor = Reference.compile(&plan, capacity).unwrap();
        let mut run = |drafting, tokens: &[u32], position, recalls| {
            let mut step = Step { drafting, ..Step::default() };
            step.push(tokens, position, [&[0, 1], &[]], 0, tokens.len()).mtp_hidden_row = recalls;
            let ticket = executor.submit(&step).unwrap();
            executor.wait(ticket).unwrap().chunks(plan.output_width()).map(<[f32]>::to_vec).collect::<Vec<_>>()
        };
        let (prompt, what) = (ids("input_ids"), path.display().to_string());
        assert_close(&what, run(false, &prompt, 0, 0).last().unwrap(), &floats(&own["last_logits"]));
        let mut rows = run(true, &[&prompt[1..], &ids("greedy_ids")[..1]].concat(), 0, 0);
        for recalls in [prompt.len() - 1, 0] {
            let best = (0..).zip(&rows[rows.len() - 1]).max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0;
            rows.extend(run(true, &[best], rows.len(), recalls));
        }
        let sums: Vec<_> = rows.iter().map(|row| row.iter().map(|logit| logit.exp()).sum::<f32>().ln()).collect();
        assert_close(&what, &sums, &floats(&expected["logsumexp"]));
        assert_close(
            &what,
            &rows[prompt.len() - 1..].concat(),
            &expected["drafts"].as_array().unwrap().iter().flat_map(floats).collect::<Vec<_>>(),
        );
    }
}
