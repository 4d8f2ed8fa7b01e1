//! The real binary, as users run it.

mod batch;
mod check;
mod convert;
mod damage;
mod fixtures;
mod hub;
mod kernel;
mod measure;
mod placement;
mod run;
mod serve;
mod skill_files;
mod skills;
mod support;
#[cfg(unix)]
mod terminal;
mod tune;
