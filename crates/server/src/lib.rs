//! The HTTP routes of OpenAI, Anthropic, Ollama and llama-server, over one [`lowbeam::Model`] or several. The routes are
//! a public interface; this crate is internal.
//!
//! A request passes through these modules:
//!
//! 1. `http` accepts the connection, checks the host, the origin and the API key, and reads the body.
//! 2. `registry` finds the request's model, and waits until it is loaded.
//! 3. `protocol` parses the JSON into a `Job`, which is the same for every API.
//! 4. `generation` starts the job on the model. The resulting `Run` gathers the model's output into answers.
//! 5. `protocol` writes those answers as one JSON body, or as server-sent events, and `http` sends them.
//!
//! `batch` takes the place of `http` for requests that come from a file, and [`relay`] helps a cluster's proxy.
//! The folder `page` holds the chat page, for which `render` turns Markdown into HTML.

mod batch;
mod error;
mod generation;
mod http;
mod limits;
mod pinned;
mod protocol;
mod registry;
pub mod relay;
mod render;
mod served;
mod server;
mod sites;
mod store;
mod telemetry;

pub use batch::{Batch, BatchLine, Outcome};
pub use pinned::Pinned;
pub use registry::{Catalog, CatalogEntry, KeepAlive, LoadError, LoadedModel, ModelCard};
pub use served::Defaults;
pub use server::{RunningServer, Server};
pub use sites::AllowedSites;
pub use store::{MemoryStore, Store};

/// Does all that a route does with a body before the model's first step. Any `route` selects one of the routes.
/// Returns `None` if the request is refused.
#[cfg(fuzzing)]
pub fn fuzz_request(model: &lowbeam::Model, route: usize, body: &[u8]) -> Option<()> {
    use protocol::{
        AnswerFn, Findings, ParseFn, RequestContext, chat, completions, fields::Object, llama, messages, ollama,
        responses, tokens,
    };
    const GENERATING: [ParseFn; 8] = [
        chat::parse,
        completions::parse,
        responses::parse,
        messages::parse,
        ollama::parse_chat,
        ollama::parse_generate,
        llama::parse_completion,
        llama::parse_infill,
    ];
    const ANSWERING: [AnswerFn; 3] = [messages::count_tokens, tokens::tokenize, tokens::detokenize];

    let served = served::ServedModel::new(model.clone(), "model");
    let target = served.named("model".into()).ok()?;
    let context = RequestContext { served: &served, target: &target, owner: "" };
    let request = Object::parse(body, &Findings::default()).ok()?;
    let route = route % (GENERATING.len() + ANSWERING.len());
    if let Some(&parse) = GENERATING.get(route) {
        let (starting, _reply) = context.prepare(parse, request).ok()?;
        starting.advance().ok()?;
    } else {
        ANSWERING[route - GENERATING.len()](request, &context).ok()?;
    }
    Some(())
}
