//! Accepts connections, and drains them at the end.

use super::socket::Socket;
use crate::{error::Error, limits};
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use lowbeam::Cancel;
use std::{io, pin::pin, time::Duration};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

/// How long a client has to take the last words of a connection that the server ends.
const FAREWELL: Duration = Duration::from_secs(2);
/// After a failed `accept`, usually for want of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub struct Limits {
    pub connections: usize,
    /// How long a client may stall in sending its request, and in reading the answer.
    pub timeout: Duration,
    pub read_timeout: Duration,
    pub drain: Duration,
}

/// Serves until `stops` is 1, and then drains until it is 2 or the time is up.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    limits: Limits,
    closing: Cancel,
    mut stops: watch::Receiver<u32>,
) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            biased;
            () = reached(&mut stops, 1) => break,
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((stream, _)) if connections.len() >= limits.connections => drop(tokio::spawn(turn_away(stream))),
            Ok((stream, _)) => drop(connections.spawn(talk(stream, router.clone(), limits, stops.clone()))),
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
    drop(listener);
    let mut drained = pin!(connections.join_all());
    tokio::select! {
        _ = &mut drained => return,
        () = sleep(limits.drain) => {}
        () = reached(&mut stops, 2) => {}
    }
    closing.cancel();
    let _ = timeout(FAREWELL, drained).await;
}

async fn reached(stops: &mut watch::Receiver<u32>, count: u32) {
    let _ = stops.wait_for(|&stops| stops >= count).await;
}

/// A connection's errors are its client's, so they end it and no more.
async fn talk(mut stream: TcpStream, router: Router, limits: Limits, mut stops: watch::Receiver<u32>) {
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(limits.timeout)
        .max_buf_size(limits::HEADER_BYTES)
        .serve_connection(
            TokioIo::new(Socket::new(&mut stream, limits.read_timeout)),
            TowerToHyperService::new(router),
        );
    tokio::select! {
        biased;
        _ = &mut connection => {
            drop(connection);
            part(stream, b"").await;
        }
        () = reached(&mut stops, 1) => {
            let mut connection = pin!(connection);
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}

async fn turn_away(stream: TcpStream) {
    let body = Error::new(503, "the server has all the connections that --connections allows").openai().to_string();
    let head =
        "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nretry-after: 1\r\nconnection: close";
    part(stream, format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes()).await;
}

/// Closing with a request unread would reset the connection, and the client might never see why it was refused.
async fn part(mut stream: TcpStream, last_words: &[u8]) {
    let farewell = async {
        stream.write_all(last_words).await?;
        let _ = stream.shutdown().await;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _ = timeout(FAREWELL, farewell).await;
}

/// Counts SIGTERM and Ctrl-C into `stops`, from the moment that this returns.
pub fn count_signals(stops: &watch::Sender<u32>) -> io::Result<()> {
    #[cfg(unix)]
    let signals = {
        use tokio::signal::unix::{SignalKind, signal};
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]
    };
    #[cfg(windows)]
    let signals = [tokio::signal::windows::ctrl_c()?];
    for mut signal in signals {
        let stops = stops.clone();
        tokio::spawn(async move {
            while signal.recv().await.is_some() {
                stops.send_modify(|stops| *stops += 1);
            }
        });
    }
    Ok(())
}
