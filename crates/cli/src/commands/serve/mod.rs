//! `lowbeam serve`: runs the `server` crate on one model or on several, until a signal comes.
//!
//! A lone model is loaded by `start`. Several make a `catalog`, which has a `recipe` for loading each, from the
//! `options` of the command line and of any `config` file.

mod args;
mod catalog;
mod config;
mod options;
mod recipe;
mod start;

pub use args::ServeArgs;

use crate::{
    args::KEY_VARIABLE,
    terminal::{log::Log, output::tell},
};
use anyhow::Result;
use config::Config;
use lowbeam_server::{MemoryStore, RunningServer, Server};
use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

pub fn main(typed: ServeArgs) -> Result<()> {
    let config = typed.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    let shared_options = config.options.overridden_by(&typed.given.0);
    let args = if typed.config.is_some() { shared_options.parse(&typed.models)? } else { typed };
    let keys = args.keys()?;
    let log = Log::start();

    if args.is_single_model() && config.models.is_empty() {
        let (running, address, model) = args.start(&keys, Arc::new(MemoryStore::default()))?;
        let activity = model.activity();
        let cache_tokens = activity.pages * activity.page_tokens;
        let summary = format!("context: {} tokens; KV cache: {cache_tokens} tokens", model.context());
        return serve(&args, !keys.is_empty(), running, address, &summary, log);
    }
    let listener = args.listen()?;
    let address = listener.local_addr()?;
    let catalog = catalog::build(&args, &shared_options, config.models)?;
    let names: Vec<&str> = catalog.entries.iter().map(|entry| entry.names[0].as_str()).collect();
    let summary = format!("models, each loaded at its first request: {}", names.join(", "));
    let running = args.add_safety_options(Server::of_catalog(catalog), &keys).start(listener)?;
    serve(&args, !keys.is_empty(), running, address, &summary, log)
}

/// Tells the user of a server that has started, and returns when it has stopped.
fn serve(
    args: &ServeArgs,
    has_key: bool,
    running: RunningServer,
    address: SocketAddr,
    summary: &str,
    mut log: Log,
) -> Result<()> {
    running.stop_on_signals()?;
    let allows_any_page = args.allow_host.iter().chain(&args.allow_origin).any(|allowed| allowed == "*");
    if !has_key && !address.ip().to_canonical().is_loopback() {
        tell(format!("warning: anyone who can reach {address} can use this server; set {KEY_VARIABLE} or --api-key"));
    } else if !has_key && allows_any_page {
        tell(format!("warning: any web page can use this server; set {KEY_VARIABLE} or --api-key"));
    }
    tell(summary);
    tell(format!("listening on http://{}", browsable(address)));

    running.wait();
    log.tell(&format!("stopping: answers under way have {} s; a second signal ends them now", args.drain));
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
