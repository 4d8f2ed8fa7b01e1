//! A mock hub on loopback, and two real models from the real one.

use crate::{fixtures::assert_same_tokens, skip, support::*};
use serde_json::json;
use sha2::{Digest, Sha256};
use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

const NAME: &str = "owner/tiny:Q8_0";
const FILE: &str = "tiny-Q8_0.gguf";

/// Starts a hub that has one file, and returns its URL. Each download's starting offset goes to `offsets`; a
/// request for the header is no download.
fn start_mock_hub(content: Vec<u8>, offsets: mpsc::Sender<usize>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming() {
            // The client is killed in the middle of a request, which is no failure of the hub.
            let _ = answer_request(stream.unwrap(), &content, &offsets);
        }
    });
    url
}

/// A download from the start stalls halfway, and one that resumes gets all the rest.
fn answer_request(mut stream: TcpStream, content: &[u8], offsets: &mpsc::Sender<usize>) -> io::Result<()> {
    let head: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let mut reply = |status: u16, headers: &str, content_length: usize, body: &[u8]| {
        write!(stream, "HTTP/1.1 {status} OK\r\nconnection: close\r\n")?;
        write!(stream, "content-length: {content_length}\r\n{headers}\r\n")?;
        stream.write_all(body)
    };
    let len = content.len();
    if head[0].starts_with("GET /api/") {
        let listing = json!({ "sha": "c".repeat(40), "siblings": [{ "rfilename": FILE }] }).to_string();
        return reply(200, "", listing.len(), listing.as_bytes());
    }
    if head[0].starts_with("HEAD") {
        return reply(200, &format!("etag: \"{:x}\"\r\n", Sha256::digest(content)), len, &[]);
    }
    let range = head.iter().find_map(|header| byte_range(header));
    if let Some((first, Some(last))) = range {
        let header = format!("content-range: bytes {first}-{last}/{len}\r\n");
        return reply(206, &header, last + 1 - first, &content[first..=last]);
    }
    let offset = range.map_or(0, |(first, _)| first);
    offsets.send(offset).unwrap();
    if offset > 0 {
        let range = format!("content-range: bytes {offset}-{}/{len}\r\n", len - 1);
        return reply(206, &range, len - offset, &content[offset..]);
    }
    reply(200, "", len, &content[..len / 2])?;
    // This waits until the client has gone.
    stream.read_to_end(&mut Vec::new())?;
    Ok(())
}

/// The first byte and any last one in a header such as `Range: bytes=100-`.
fn byte_range(header: &str) -> Option<(usize, Option<usize>)> {
    let header = header.to_lowercase();
    let (first, last) = header.strip_prefix("range: bytes=")?.split_once('-')?;
    Some((first.parse().ok()?, last.parse().ok()))
}

#[test]
fn what_cannot_run_is_refused_before_its_download_as_loading_would_refuse_it() {
    let whole = fs::read(fixture("gguf/llama-Q8_0.gguf")).unwrap();
    let changes: [(&[u8], &[u8]); 3] = [
        (b"llama.block_count", b"llama.block_xount"),
        (b"blk.1.ffn_up.weight", b"blk.1.ffn_xp.weight"),
        (b"\x05\0\0\0\0\0\0\0gpt-2", b"\x05\0\0\0\0\0\0\0gpt-9"),
    ];
    for (old, new) in changes {
        let mut content = whole.clone();
        let offset = content.windows(old.len()).position(|bytes| bytes == old).unwrap();
        content[offset..offset + new.len()].copy_from_slice(new);
        let scratch = Scratch::new();
        let at_load = lowbeam("run", scratch.write(FILE, &content), &["Hello"]).fails(1);

        let (sender, offsets) = mpsc::channel();
        let mut run = lowbeam("run", format!("https://hf.co/owner/tiny/resolve/main/{FILE}?download=true"), &["Hello"]);
        run.env("HF_ENDPOINT", start_mock_hub(content, sender)).env("HF_HUB_CACHE", scratch.path());
        let before = run.env("HF_HOME", scratch.path()).env_remove("HF_TOKEN").env_remove("HF_HUB_OFFLINE").fails(1);
        assert_has(&before, &[at_load.trim_start_matches("error: "), "no weights were downloaded"]);
        assert_eq!(offsets.try_iter().count(), 0);
    }
}

#[test]
fn a_killed_pull_resumes_and_leaves_nothing_half_made() {
    let content = fs::read(fixture("gguf/llama-Q8_0.gguf")).unwrap();
    let (sender, offsets) = mpsc::channel();
    let endpoint = start_mock_hub(content.clone(), sender);
    let scratch = Scratch::new();
    let at_mock = |mut command: Command| {
        command.env("HF_ENDPOINT", &endpoint).env("HF_HOME", scratch.path()).env("HF_HUB_CACHE", scratch.path());
        command.env_remove("HF_TOKEN");
        command
    };
    let pull = || {
        let mut command = at_mock(lowbeam("pull", NAME, &[]));
        command.env_remove("HF_HUB_OFFLINE");
        command
    };

    let mut child = pull().stderr(Stdio::null()).spawn().unwrap();
    let partial = scratch.path().join(format!("models--owner--tiny/blobs/{:x}.incomplete", Sha256::digest(&content)));
    while !fs::metadata(&partial).is_ok_and(|partial| partial.len() > 0) {
        assert!(child.try_wait().unwrap().is_none(), "the pull ended early");
        thread::sleep(Duration::from_millis(5));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    let saved = fs::metadata(&partial).unwrap().len() as usize;
    assert!(!partial.with_extension("").exists());
    assert_eq!(at_mock(bare("list")).arg("--json").json(), json!([]));
    assert_has(&at_mock(lowbeam("run", NAME, &["Hello"])).fails(1), &["HF_HUB_OFFLINE"]);

    let path = pull().succeeds().stdout;
    assert_eq!(offsets.try_iter().collect::<Vec<_>>(), [0, saved]);
    assert_eq!(fs::read(path.trim_end()).unwrap(), content);
    assert_eq!(at_mock(bare("list")).arg("--json").json()[0]["bytes"], content.len());
    at_mock(lowbeam("run", NAME, &["Hello", "-n", "2"])).succeeds();
    let checked = at_mock(lowbeam("verify", NAME, &["--json"])).json();
    assert_eq!((&checked["hashed_files"], &checked["unhashed_files"]), (&json!(1), &json!(0)));

    // Where the cache cannot link, the file is not named by its hash.
    if Path::new(path.trim_end()).is_symlink() {
        let mut damaged = content;
        *damaged.iter_mut().nth_back(2000).unwrap() ^= 1;
        fs::write(path.trim_end(), damaged).unwrap();
        assert_has(&at_mock(lowbeam("verify", NAME, &[])).fails(1), &[FILE, "hash"]);
    }
}

#[test]
fn info_says_of_a_model_on_the_hub_what_it_says_of_its_file_and_downloads_no_weights() {
    let file = fixture("gguf/llama-Q8_0.gguf");
    let (sender, offsets) = mpsc::channel();
    let scratch = Scratch::new();
    let options = ["--device", "cpu", "--max-memory", "1GB", "-c", "256", "--json"];
    let mut info = lowbeam("info", NAME, &options);
    info.env("HF_ENDPOINT", start_mock_hub(fs::read(&file).unwrap(), sender)).env("HF_HUB_CACHE", scratch.path());
    info.env("HF_HOME", scratch.path()).env("TMPDIR", scratch.path());
    let on_hub = info.env_remove("HF_TOKEN").env_remove("HF_HUB_OFFLINE").json();

    let mut expected = lowbeam("info", &file, &options).json();
    assert_eq!((&expected["downloaded"], &expected["needs"]["context"]), (&json!(true), &json!(256)));
    expected["downloaded"] = json!(false);
    expected["files"] = json!([FILE]);
    assert_eq!(on_hub, expected);
    assert_eq!((offsets.try_iter().count(), files_in(scratch.path())), (0, Vec::new()));
}

/// Downloads a model, and returns whether that worked. If the hub is out of reach, it reports the test as skipped.
fn fetch(name: &str) -> bool {
    let fetched = lowbeam("tokenize", name, &["--raw", "Hello"]).env_remove("HF_HUB_OFFLINE").output().unwrap();
    let why = text(&fetched.stderr);
    if ["cannot reach", " answered "].iter().any(|sign| why.contains(sign)) {
        skip::for_hardware(format!("the hub is out of reach for {name}: {why}"));
        return false;
    }
    assert!(fetched.status.success(), "{why}");
    true
}

/// The expected values come from `record_real_models.py`.
fn check_real_model(name: &str) {
    if !fetch(name) {
        return;
    }
    let records = read_json(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/real_models.json")));
    let scratch = Scratch::new();
    for case in records[name].as_array().unwrap() {
        let messages = scratch.write("messages.json", case["messages"].to_string());
        let (tokenize, run) = match case["raw"].as_str() {
            Some(text) => (["--raw", text], vec!["--raw", text]),
            None => (["--messages", &messages], vec![case["messages"][0]["content"].as_str().unwrap()]),
        };
        assert_eq!(lowbeam("tokenize", name, &tokenize).json()["input_ids"], case["input_ids"]);
        assert_same_tokens(Path::new(name), &logits(name, case, &["-n", "24"]).json(), case, 0.0);
        let answer = lowbeam("run", name, &run).args(["-n", "24", "--temperature=0"]).succeeds().stdout;
        assert_eq!(answer.strip_suffix('\n'), case["answer"].as_str());
    }
}

#[test]
fn real_smollm2_matches_transformers() {
    check_real_model("HuggingFaceTB/SmolLM2-135M-Instruct");
}

#[test]
fn real_gpt2_matches_transformers() {
    check_real_model("openai-community/gpt2");
}

#[test]
fn real_smollm2_keeps_the_kv_cache_that_placement_reserved_on_wgpu() {
    const NAME: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
    if !has_wgpu() || !fetch(NAME) {
        return;
    }
    let placement = ["--device", "wgpu,cpu", "--max-memory", "wgpu=300MB", "--context", "8192"];
    let told = lowbeam("logits", NAME, &placement).args(["--ids", "1"]).succeeds().stderr;
    assert_has(&told, &["wgpu:0", "; cpu ("]);
    assert!(!told.contains("the KV cache holds"), "{told}");
}

/// The texts are two pages of the manual. On 1,024 tokens, a plain regression leaves a perplexity of many thousands.
#[test]
fn real_smollm2_does_not_learn_its_calibration_text_by_heart() {
    const NAME: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
    if !fetch(NAME) {
        return;
    }
    let scratch = Scratch::new();
    let model = scratch.path().join("two-bit.cmf");
    let page = |name: &str| format!("{}/../../docs/{name}.md", env!("CARGO_MANIFEST_DIR"));
    let seen = page("cli");
    let other = page("architecture");
    let args = ["--codec", "q2tp", "--calibrate", &seen, "--calibration-tokens", "1024", "-o"];
    lowbeam("convert", NAME, &args).arg(&model).succeeds();
    let perplexity = |text: &str| {
        lowbeam("eval", &model, &["--text", text, "--windows", "1", "--json"]).json()["perplexity"].as_f64().unwrap()
    };
    let seen = perplexity(&seen);
    let other = perplexity(&other);
    assert!(other < 20.0 * seen, "{seen} and {other}");
}
