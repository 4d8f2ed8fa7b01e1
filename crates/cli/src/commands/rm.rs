//! `lowbeam rm`: removes downloads from the Hugging Face cache.

use crate::terminal::output::{print_line, tell};
use anyhow::Result;
use indicatif::HumanBytes;
use lowbeam::internal::{remove_download, remove_repository};

#[derive(clap::Args)]
pub struct RmArgs {
    /// A download, by the name that `lowbeam list` shows
    #[arg(value_name = "NAME", required = true)]
    downloads: Vec<String>,
    /// Remove all that the cache has of owner/name: every tag and revision, unfinished downloads, and other programs'
    /// files
    #[arg(long)]
    all: bool,
}

pub fn main(args: RmArgs) -> Result<()> {
    for name in &args.downloads {
        let removal = if args.all { remove_repository(name)? } else { remove_download(name)? };
        print_line(format!("removed {}, which freed {}", removal.name, HumanBytes(removal.freed_bytes)))?;
        if removal.remaining_bytes > 0 {
            tell(format!(
                "note: the cache still has {} of that repository; `lowbeam rm --all {}` removes the rest",
                HumanBytes(removal.remaining_bytes),
                removal.repository
            ));
        }
    }
    Ok(())
}
