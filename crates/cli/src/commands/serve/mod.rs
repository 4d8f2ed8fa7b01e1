//! `lowbeam serve`: loads a model, and runs the `server` crate on it until a signal comes.

mod args;
mod start;

pub use args::ServeArgs;

use crate::{
    args::KEY_VARIABLE,
    terminal::{log::Log, output::tell},
};
use anyhow::Result;
use lowbeam_server::MemoryStore;
use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

pub fn main(args: ServeArgs) -> Result<()> {
    let keys = args.keys()?;
    let drain_seconds = args.drain;
    let allows_any_page = args.allow_host.iter().chain(&args.allow_origin).any(|allowed| allowed == "*");
    let mut log = Log::start();
    let (running, address, model) = args.start(&keys, Arc::new(MemoryStore::default()))?;
    running.stop_on_signals()?;

    if keys.is_empty() && !address.ip().to_canonical().is_loopback() {
        tell(format!("warning: anyone who can reach {address} can use this server; set {KEY_VARIABLE} or --api-key"));
    } else if keys.is_empty() && allows_any_page {
        tell(format!("warning: any web page can use this server; set {KEY_VARIABLE} or --api-key"));
    }
    let activity = model.activity();
    tell(format!("context: {} tokens; KV cache: {} tokens", model.context(), activity.pages * activity.page_tokens));
    tell(format!("listening on http://{}", browsable(address)));

    running.wait();
    log.tell(&format!("stopping: answers under way have {drain_seconds} s; a second signal ends them now"));
    running.stop();
    Ok(())
}

/// Replaces an address such as 0.0.0.0, which stands for all and which browsers refuse, with the loopback address.
fn browsable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}
