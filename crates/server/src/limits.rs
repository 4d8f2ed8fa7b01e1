//! The most that a client may ask for. `docs/server.md` states each of these.

pub const HEADER_BYTES: usize = 64 << 10;
/// A whole body. A conversation brings all its images again in each request, and a photo is some 5 MB of base64.
pub const BODY_BYTES: usize = 64 << 20;
/// A body without its images.
pub const JSON_BYTES: usize = 8 << 20;
/// Bodies past this size are processed one at a time, in their own queue, so that they hold up no ordinary request.
pub const LARGE_BODY_BYTES: usize = 256 << 10;
/// The large bodies in memory at once.
pub const LARGE_BODIES: usize = 16;
/// The large bodies that have turned out to have images, which then no longer count among those.
pub const IMAGE_BODIES_BYTES: usize = 1 << 30;
/// A body gets a second more than the timeout for each so many bytes that have come.
pub const BODY_BYTES_PER_SECOND: usize = 32 << 10;
/// The depth of a request's JSON.
pub const NESTING: usize = 64;
/// Messages, input items, or the parts of one of them.
pub const MESSAGES: usize = 4096;
pub const TOOLS: usize = 512;
/// The answers to one request: `n` times the number of prompts.
pub const ANSWERS: usize = 128;
/// A schema as compact JSON, a regular expression or a grammar.
pub const SCHEMA_BYTES: usize = 256 << 10;
/// Requests with more than this to compile are processed one at a time, in their own queue.
pub const LARGE_GRAMMAR_BYTES: usize = 16 << 10;
/// The requests whose images are decoded and encoded at once, in their own queue.
pub const IMAGE_TASKS: usize = 2;
/// The blocking tasks that may go on beside the ordinary ones, because they have proved slow.
pub const SLOW_TASKS: usize = 8;
/// All stored responses and threads together. One may have an eighth of it.
pub const STORED_BYTES: usize = 256 << 20;
pub const SKILLS: usize = 4096;
pub const SKILL_NAME_BYTES: usize = 256;
pub const STOP_STRINGS: usize = 64;
pub const LOGIT_BIASES: usize = 1024;
pub const TOP_LOGPROBS: usize = 20;
/// The items of `/infill`'s `input_extra`.
pub const INFILL_FILES: usize = 4096;
/// The paths in llama-server's `response_fields`.
pub const RESPONSE_FIELDS: usize = 64;
/// The texts to embed, or the documents to rerank, in one request.
pub const ENCODED_TEXTS: usize = 8192;
/// The text of all token ids in one request for embeddings.
pub const DECODED_TEXT_BYTES: usize = JSON_BYTES;
/// The tokens in one call to `/detokenize`.
pub const DETOKENIZED_TOKENS: usize = 1 << 20;
