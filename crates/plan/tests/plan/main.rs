//! What a plan records, how it fuses, and how its memory is laid out. The back ends' numbers are tested by the
//! conformance cases.

mod buffers;
mod compare;
mod cut;
mod fusion;
mod sections;
mod states;
mod support;
