//! `/v1/rerank` and `/v2/rerank`, with the fields of both Cohere and Jina.

use super::{EncoderJob, EncoderRoute, refusal, take_truncate};
use crate::{
    error::Result,
    limits,
    protocol::{
        context::RequestContext,
        fields::{Field, Object},
    },
};
use lowbeam::{RerankOptions, Task};
use serde_json::{Value, json};

pub const V1: EncoderRoute = EncoderRoute {
    task: Task::Rerank,
    takes_keep_alive: false,
    start: |request, context| start(request, context, false),
};
/// Cohere's second version cuts long documents unasked.
pub const V2: EncoderRoute = EncoderRoute {
    task: Task::Rerank,
    takes_keep_alive: false,
    start: |request, context| start(request, context, true),
};

fn start(mut request: Object, context: &RequestContext, truncates_by_default: bool) -> Result<EncoderJob> {
    let query = request.require_string("query").unwrap_or_default();
    let documents = request.require("documents").map(|field| field.into_list(limits::ENCODED_TEXTS));
    let documents: Vec<String> = documents.into_iter().flatten().filter_map(read_document).collect();
    let top_n = request.take_count("top_n", 1..=usize::MAX).unwrap_or(usize::MAX);
    let returns_documents = request.take_flag("return_documents");
    let mut options =
        RerankOptions::new().truncate(take_truncate(&mut request, context).unwrap_or(truncates_by_default));
    if let Some(instruction) = request.take_as::<String>("instruction") {
        options = options.prompt(instruction);
    }
    request.accept_only("rank_fields", json!(["text"]), "only a document's `text` is ranked; put the rest there");
    request.findings.check()?;

    let encoding = context.target.model.start_reranking(&query, &documents, &options);
    let encoding = encoding.map_err(|error| refusal(error, "documents"))?;
    let tokens = encoding.tokens();
    let model = context.target.name.clone();
    let write_reply = Box::new(move |vectors: Vec<Vec<f32>>| {
        let mut ranking: Vec<(usize, f32)> = vectors.concat().into_iter().enumerate().collect();
        ranking.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        let to_result = |(index, score): (usize, f32)| {
            let mut result = json!({ "index": index, "relevance_score": score });
            if returns_documents {
                result["document"] = json!({ "text": documents[index] });
            }
            result
        };
        let results: Vec<Value> = ranking.into_iter().take(top_n).map(to_result).collect();
        serde_json::to_string(&json!({
            "object": "list",
            "model": model,
            "results": results,
            "usage": { "prompt_tokens": tokens, "total_tokens": tokens },
            "meta": { "tokens": { "input_tokens": tokens } },
        }))
    });
    Ok(EncoderJob { encoding, write_reply })
}

/// A document is a text, or an object that has one.
fn read_document(field: Field) -> Option<String> {
    if field.value.is_object() { field.into_object()?.require_string("text") } else { field.read() }
}
