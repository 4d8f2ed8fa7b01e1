//! Progress bars on stderr. They show only on a terminal, and leave no trace once they are dropped.

use super::output::{escape_controls, tell};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use lowbeam::{LoadProgress, Progress};

/// A bar that shows at its first change. `counts` is an indicatif template for the numbers beside it.
pub fn bar(label: &str, total: u64, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {counts}, {{eta}} left"))
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style).with_message(escape_controls(label)).with_finish(ProgressFinish::AndClear)
}

/// A bar that shows at once, and counts things such as "3 of 8 tests".
pub fn counting_bar(label: &str, total: usize, things: &str) -> ProgressBar {
    let bar = bar(label, total as u64, &format!("{{pos}} of {{len}} {things}"));
    bar.tick();
    bar
}

/// Shows one bar at a time for work that goes through several named parts, such as files or stages.
#[derive(Default)]
pub struct BarSequence {
    /// The name of the part under way, and its bar.
    current: Option<(String, ProgressBar)>,
}

impl BarSequence {
    /// The bar of the part with this name. If another part was under way, `new_bar` replaces its bar.
    pub fn bar_for(&mut self, name: &str, new_bar: impl FnOnce() -> ProgressBar) -> &ProgressBar {
        if self.current.as_ref().is_some_and(|(current_name, _)| current_name != name) {
            self.current = None;
        }
        let (_, bar) = self.current.get_or_insert_with(|| (name.to_owned(), new_bar()));
        bar
    }
}

/// A callback that shows a bar for each file that is downloaded, or a line where stderr is no terminal.
pub fn download_bars() -> impl FnMut(Progress) + Send + 'static {
    let mut bars = BarSequence::default();
    move |Progress { file, done, total, .. }| {
        let bar = bars.bar_for(file, || {
            let bar = bar(file, total, "{bytes} of {total_bytes}, {bytes_per_sec}").with_position(done);
            if bar.is_hidden() {
                tell(format!("downloading {file} ({})", HumanBytes(total)));
            }
            bar
        });
        bar.set_position(done);
        if done >= total {
            bar.finish_and_clear();
        }
    }
}

/// A callback that shows a bar while a model's weights load.
pub fn loading_bar() -> impl FnMut(LoadProgress) + Send + 'static {
    let mut shown = None;
    move |LoadProgress { done, total, .. }| {
        if done < total {
            shown.get_or_insert_with(|| bar("loading", total, "{bytes} of {total_bytes}")).set_position(done);
        } else {
            shown = None;
        }
    }
}
