//! The real binary, as users run it.

mod batch;
#[cfg(unix)]
mod chat;
mod check;
mod convert;
mod convert_devices;
mod convert_gguf;
mod convert_resume;
mod damage;
#[cfg(target_os = "linux")]
mod disk;
mod downloads;
mod fixtures;
mod hub;
mod images;
mod info;
mod kernel;
mod measure;
#[cfg(target_os = "linux")]
mod memory;
mod ollama;
mod placement;
mod released;
mod run;
mod serve;
mod skill_files;
mod skills;
#[path = "../../../../tests/skip.rs"]
mod skip;
mod spellings;
mod support;
mod surface;
#[cfg(unix)]
mod terminal;
mod tune;
#[cfg(unix)]
mod users_files;
