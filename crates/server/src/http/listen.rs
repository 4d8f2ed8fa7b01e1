//! Accepts connections, and drains them when the server stops.

use super::socket::Socket;
use crate::{error::Error, limits};
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use std::{io, pin::pin, time::Duration};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

/// How long a client has to take the last bytes of a connection that the server ends.
const LINGER: Duration = Duration::from_secs(2);
/// The pause after a failed `accept`, which is usually for want of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub struct ConnectionLimits {
    pub max_connections: usize,
    /// How long a client may stall in sending its request.
    pub request_timeout: Duration,
    /// How long a client may stall in reading the response.
    pub response_timeout: Duration,
    /// How long [`Phase::Draining`] may last.
    pub drain: Duration,
}

/// The stages of a server's life, in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Serving,
    /// The port is closed, and the requests under way may finish.
    Draining,
    /// The requests that remain get an error.
    Closing,
}

/// Serves until the drain begins, and returns when it is over. It calls `end_requests` for those that outlast the
/// drain.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    limits: ConnectionLimits,
    end_requests: impl FnOnce(),
    mut phase: watch::Receiver<Phase>,
) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            biased;
            () = wait_for(&mut phase, Phase::Draining) => break,
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((stream, _)) if connections.len() >= limits.max_connections => {
                tokio::spawn(refuse_connection(stream));
            }
            Ok((stream, _)) => {
                connections.spawn(serve_connection(stream, router.clone(), limits, phase.clone()));
            }
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
    drop(listener);
    let mut all_closed = pin!(connections.join_all());
    tokio::select! {
        _ = &mut all_closed => return,
        () = sleep(limits.drain) => {}
        () = wait_for(&mut phase, Phase::Closing) => {}
    }
    end_requests();
    let _ = timeout(LINGER, all_closed).await;
}

/// Waits until the server has reached or passed the `wanted` phase, or is dropped.
pub async fn wait_for(phase: &mut watch::Receiver<Phase>, wanted: Phase) {
    let _ = phase.wait_for(|&current| current >= wanted).await;
}

/// A connection's errors are its client's, so they end it and are not reported.
async fn serve_connection(
    mut stream: TcpStream,
    router: Router,
    limits: ConnectionLimits,
    mut phase: watch::Receiver<Phase>,
) {
    let socket = Socket::new(&mut stream, limits.response_timeout);
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(limits.request_timeout)
        .max_buf_size(limits::HEADER_BYTES)
        .serve_connection(TokioIo::new(socket), TowerToHyperService::new(router));
    tokio::select! {
        biased;
        _ = &mut connection => {
            drop(connection);
            close_lingering(stream, b"").await;
        }
        () = wait_for(&mut phase, Phase::Draining) => {
            let mut connection = pin!(connection);
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}

/// Answers 503 without parsing the request.
async fn refuse_connection(stream: TcpStream) {
    let error = Error::new(503, "the server has all the connections that --connections allows");
    let body = error.openai_json().to_string();
    let response = format!(
        "HTTP/1.1 503 Service Unavailable\r\n\
         content-type: application/json\r\n\
         retry-after: 1\r\n\
         connection: close\r\n\
         content-length: {}\r\n\r\n{body}",
        body.len()
    );
    close_lingering(stream, response.as_bytes()).await;
}

/// Sends `last_bytes`, and discards what the client still sends, for a while. Closing with a request unread would reset
/// the connection, and the client might never see why it was refused.
async fn close_lingering(mut stream: TcpStream, last_bytes: &[u8]) {
    let send_and_discard = async {
        stream.write_all(last_bytes).await?;
        let _ = stream.shutdown().await;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _ = timeout(LINGER, send_and_discard).await;
}

/// From the moment that this returns, each SIGTERM or Ctrl-C moves the server on to its next phase.
pub fn advance_on_signals(phase: &watch::Sender<Phase>) -> io::Result<()> {
    #[cfg(unix)]
    let signals = {
        use tokio::signal::unix::{SignalKind, signal};
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]
    };
    #[cfg(windows)]
    let signals = [tokio::signal::windows::ctrl_c()?];
    for mut signal in signals {
        let phase = phase.clone();
        tokio::spawn(async move {
            while signal.recv().await.is_some() {
                phase.send_modify(|phase| {
                    *phase = match phase {
                        Phase::Serving => Phase::Draining,
                        Phase::Draining | Phase::Closing => Phase::Closing,
                    }
                });
            }
        });
    }
    Ok(())
}
