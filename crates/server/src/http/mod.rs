//! The transport: connections, guards, request bodies and streams of events.

pub mod exchange;
pub mod guard;
mod intake;
mod inventory;
pub mod listen;
mod page;
mod response;
pub mod routes;
mod socket;
mod stream;
