//! The transport: connections, guards, request bodies and streams of events.

mod exchange;
pub mod guard;
mod intake;
pub mod listen;
mod page;
mod response;
pub mod routes;
mod socket;
mod stream;
