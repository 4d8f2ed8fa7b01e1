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

pub struct Request {
    pub at_store: bool,
    pub method: String,
    pub path: String,
    pub offset: Option<usize>,
    pub token: Option<String>,
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// Redirect as huggingface.co does; otherwise answer directly, with a plain ETag, as mirrors do.
    pub redirects: bool,
    /// Sent in place of every hash.
    pub etag: Option<String>,
    pub faults: VecDeque<Fault>,
    pub requests: Vec<Request>,
}

pub struct Mock {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start(state: State) -> Self {
        let state = Arc::new(Mutex::new(state));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, store] = listeners.each_ref().map(|it| format!("http://{}", it.local_addr().unwrap()));
        for (listener, at_store) in listeners.into_iter().zip([false, true]) {
            let (state, store) = (state.clone(), store.clone());
            thread::spawn(move || listener.incoming().flatten().for_each(|it| serve(it, &state, &store, at_store)));
        }
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The offset that each download of a large file asked for.
    pub fn offsets(&self) -> Vec<usize> {
        let state = self.state();
        let serves = |request: &&Request| request.method == "GET" && request.at_store == state.redirects;
        state.requests.iter().filter(serves).filter(|it| is_large(&it.path)).map(|it| it.offset.unwrap_or(0)).collect()
    }
}

fn is_large(file: &str) -> bool {
    !file.ends_with(".json") && !file.ends_with(".jinja") && !file.starts_with("/api/")
}

pub fn hash(file: &str, content: &[u8]) -> String {
    if is_large(file) {
        format!("{:x}", sha2::Sha256::digest(content))
    } else {
        format!("{:x}", sha1::Sha1::digest([format!("blob {}\0", content.len()).as_bytes(), content].concat()))
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>, store: &str, at_store: bool) {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let words: Vec<&str> = lines[0].split(' ').collect();
    let request = Request {
        at_store,
        method: words[0].into(),
        path: words[1].into(),
        offset: header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()),
        token: header("authorization: Bearer ").map(str::to_owned),
    };
    let mut state = state.lock().unwrap();
    let is_download = request.method == "GET" && is_large(&request.path) && at_store == state.redirects;
    let fault = if is_download { state.faults.pop_front() } else { None };
    let (status, headers, body) = answer(&state, &request, store, fault);
    state.requests.push(request);
    drop(state);

    let sent = match fault {
        _ if words[0] == "HEAD" => 0,
        Some(Fault::CutHalfway | Fault::Stall) => body.len() / 2,
        _ => body.len(),
    };
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
    _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
    if fault == Some(Fault::Stall) {
        _ = stream.read(&mut [0]);
    }
}

fn answer(state: &State, request: &Request, store: &str, fault: Option<Fault>) -> (u16, String, Vec<u8>) {
    let bare = |status, headers: &str| (status, headers.to_owned(), b"a page".to_vec());
    if let Some(revision) = request.path.strip_prefix("/api/models/owner/name/revision/") {
        if !["main", "refs%2Fpr%2F1", &state.commit].contains(&revision) {
            return bare(404, "x-error-code: RevisionNotFound\r\n");
        }
        let siblings: Vec<_> = state.files.keys().map(|file| json!({"rfilename": file})).collect();
        return (200, String::new(), json!({"sha": state.commit, "siblings": siblings}).to_string().into());
    }
    let Some((before, escaped)) = request.path.split_once(&format!("/{}/", state.commit)) else { return bare(401, "") };
    let file = escaped.replace("%20", " ").replace("%23", "#");
    let mut body = state.files[&file].clone();
    let etag = state.etag.clone().unwrap_or_else(|| hash(&file, &body));
    if state.redirects && before == "/owner/name/resolve" {
        let (location, linked) = (format!("/moved/{}/{escaped}", state.commit), format!("x-linked-etag: \"{etag}\""));
        return match is_large(&file) {
            true => bare(302, &format!("location: {store}{location}\r\n{linked}\r\nx-linked-size: {}\r\n", body.len())),
            false => bare(307, &format!("location: {location}\r\n{linked}\r\n")),
        };
    }
    let etag = format!("etag: W/\"{}\"\r\n", if state.redirects { "0".repeat(64) } else { etag });
    if fault == Some(Fault::ChangeByte) {
        *body.last_mut().unwrap() ^= 1;
    }
    match (fault, request.offset) {
        (Some(Fault::Status(status)), _) => bare(status, ""),
        (Some(Fault::Limited(header)), _) => bare(429, &format!("{header}\r\n")),
        (Some(Fault::RefuseRange), _) => bare(416, ""),
        (Some(Fault::IgnoreRange), _) | (_, None) => (200, etag, body),
        (_, Some(at)) => {
            (206, format!("content-range: bytes {at}-{}/{}\r\n", body.len() - 1, body.len()), body[at..].into())
        }
    }
}
