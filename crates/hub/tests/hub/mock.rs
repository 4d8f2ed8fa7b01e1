//! A hub on the loopback interface, with a second port as its store of large files.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use serde_json::json;
use sha2::Digest;

/// What goes wrong with one download of a large file.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    CutHalfway,
    IgnoreRange,
    RefuseRange,
    ChangeByte,
    Stall,
    Status(u16),
    /// A 429 with this header.
    Limited(&'static str),
}

/// The two servers of the mock.
#[derive(Clone, Copy, PartialEq)]
pub enum Server {
    Hub,
    Store,
}

pub struct Request {
    pub server: Server,
    pub method: String,
    pub path: String,
    /// The start of its `Range`.
    pub offset: Option<usize>,
    /// The last byte of its `Range`, unless that is open.
    pub last: Option<usize>,
    pub token: Option<String>,
}

/// What the mock serves and what it has been asked. Tests change it between calls.
#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// Whether to redirect as huggingface.co does. Otherwise it answers directly, with a plain ETag, as mirrors do.
    pub redirects: bool,
    /// If this is set, it is sent in place of every hash.
    pub etag: Option<String>,
    /// One for each of the next downloads of a large file.
    pub faults: VecDeque<Fault>,
    pub requests: Vec<Request>,
}

impl State {
    /// Whether the response to this request is the content of a large file, and not a redirect to it.
    fn is_large_download(&self, request: &Request) -> bool {
        let holder = if self.redirects { Server::Store } else { Server::Hub };
        request.method == "GET" && request.server == holder && is_large(&request.path)
    }
}

pub struct Mock {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start(state: State) -> Self {
        let state = Arc::new(Mutex::new(state));
        let hub = TcpListener::bind("127.0.0.1:0").unwrap();
        let store = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", hub.local_addr().unwrap());
        let store_url = format!("http://{}", store.local_addr().unwrap());
        for (listener, server) in [(hub, Server::Hub), (store, Server::Store)] {
            let state = state.clone();
            let store_url = store_url.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    serve(stream, server, &state, &store_url);
                }
            });
        }
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The offset that each download of a large file asked for.
    pub fn offsets(&self) -> Vec<usize> {
        let state = self.state();
        let downloads = state.requests.iter().filter(|request| state.is_large_download(request));
        downloads.map(|request| request.offset.unwrap_or(0)).collect()
    }
}

/// Whether the real hub would keep this in its store of large files.
fn is_large(file: &str) -> bool {
    !file.ends_with(".json") && !file.ends_with(".jinja") && !file.starts_with("/api/")
}

/// The name of a file's blob.
pub fn hash(file: &str, content: &[u8]) -> String {
    if is_large(file) {
        format!("{:x}", sha2::Sha256::digest(content))
    } else {
        format!("{:x}", sha1::Sha1::digest([format!("blob {}\0", content.len()).as_bytes(), content].concat()))
    }
}

struct Response {
    status: u16,
    /// Each is `name: value`.
    headers: Vec<String>,
    body: Vec<u8>,
}

impl Response {
    /// An error or a redirect, with a body that is no file's.
    fn page(status: u16, headers: &[&str]) -> Self {
        Self { status, headers: headers.iter().map(|&header| header.into()).collect(), body: b"a page".into() }
    }
}

/// Answers the one request of a connection.
fn serve(mut stream: TcpStream, server: Server, state: &Mutex<State>, store_url: &str) {
    let request = read_request(&stream, server);
    let is_head = request.method == "HEAD";
    let mut state = state.lock().unwrap();
    let fault = if state.is_large_download(&request) { state.faults.pop_front() } else { None };
    let Response { status, headers, body } = respond(&state, &request, store_url, fault);
    state.requests.push(request);
    drop(state);

    let sent_bytes = match fault {
        _ if is_head => 0,
        Some(Fault::CutHalfway | Fault::Stall) => body.len() / 2,
        _ => body.len(),
    };
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
    _ = stream.write_all(&[head.as_bytes(), &body[..sent_bytes]].concat());
    if fault == Some(Fault::Stall) {
        // This returns when the client hangs up.
        _ = stream.read(&mut [0]);
    }
}

fn read_request(stream: &TcpStream, server: Server) -> Request {
    let lines: Vec<String> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
    let request_line: Vec<&str> = lines[0].split(' ').collect();
    let range = header("range: bytes=").and_then(|range| range.split_once('-'));
    Request {
        server,
        method: request_line[0].into(),
        path: request_line[1].into(),
        offset: range.map(|(first, _)| first.parse().unwrap()),
        last: range.and_then(|(_, last)| last.parse().ok()),
        token: header("authorization: Bearer ").map(str::to_owned),
    }
}

fn respond(state: &State, request: &Request, store_url: &str, fault: Option<Fault>) -> Response {
    if let Some(revision) = request.path.strip_prefix("/api/models/owner/name/revision/") {
        return listing(state, revision);
    }
    let Some((route, escaped_file)) = request.path.split_once(&format!("/{}/", state.commit)) else {
        return Response::page(401, &[]);
    };
    let file = escaped_file.replace("%20", " ").replace("%23", "#");
    let content = &state.files[&file];
    let blob_hash = state.etag.clone().unwrap_or_else(|| hash(&file, content));
    if state.redirects && route == "/owner/name/resolve" {
        let path = format!("/moved/{}/{escaped_file}", state.commit);
        let linked_etag = format!("x-linked-etag: \"{blob_hash}\"");
        if !is_large(&file) {
            return Response::page(307, &[&format!("location: {path}"), &linked_etag]);
        }
        let linked_size = format!("x-linked-size: {}", content.len());
        return Response::page(302, &[&format!("location: {store_url}{path}"), &linked_etag, &linked_size]);
    }
    // After a redirect, the ETag is not the file's hash.
    let etag = if state.redirects { "0".repeat(64) } else { blob_hash };
    file_content(content.clone(), &etag, request, fault)
}

fn listing(state: &State, revision: &str) -> Response {
    if !["main", "refs%2Fpr%2F1", &state.commit].contains(&revision) {
        return Response::page(404, &["x-error-code: RevisionNotFound"]);
    }
    let siblings: Vec<_> = state.files.keys().map(|file| json!({"rfilename": file})).collect();
    let body = json!({"sha": state.commit, "siblings": siblings}).to_string().into();
    Response { status: 200, headers: Vec::new(), body }
}

fn file_content(mut body: Vec<u8>, etag: &str, request: &Request, fault: Option<Fault>) -> Response {
    if fault == Some(Fault::ChangeByte) {
        *body.last_mut().unwrap() ^= 1;
    }
    match (fault, request.offset) {
        (Some(Fault::Status(status)), _) => Response::page(status, &[]),
        (Some(Fault::Limited(header)), _) => Response::page(429, &[header]),
        (Some(Fault::RefuseRange), _) => Response::page(416, &[]),
        (Some(Fault::IgnoreRange), _) | (_, None) => {
            Response { status: 200, headers: vec![format!("etag: W/\"{etag}\"")], body }
        }
        (_, Some(offset)) => {
            let last = request.last.unwrap_or(body.len() - 1);
            let range = format!("content-range: bytes {offset}-{last}/{}", body.len());
            Response { status: 206, headers: vec![range], body: body[offset..=last].into() }
        }
    }
}
