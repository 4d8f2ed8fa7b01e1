//! Ctrl-C while the chat is at work. At the prompt, the line editor takes that key itself.

use crate::process::signals;
use anyhow::Result;
use lowbeam::Cancel;
use std::sync::{Arc, Mutex, PoisonError};

/// An answer stops only between steps, which can be long, and a load not at all. So many presses of Ctrl-C during one
/// piece of work end the program.
const PRESSES_TO_QUIT: u32 = 3;

#[derive(Clone, Default)]
pub struct CtrlC(Arc<Mutex<CurrentWork>>);

#[derive(Default)]
struct CurrentWork {
    cancel: Cancel,
    presses: u32,
}

impl CtrlC {
    pub fn install() -> Result<Self> {
        let ctrl_c = Self::default();
        let for_handler = ctrl_c.clone();
        ctrlc::set_handler(move || for_handler.press())?;
        Ok(ctrl_c)
    }

    fn press(&self) {
        let mut work = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        work.cancel.cancel();
        work.presses += 1;
        if work.presses == PRESSES_TO_QUIT {
            signals::exit(signals::INTERRUPT);
        }
    }

    /// Returns the flag for a new piece of work, which Ctrl-C sets from now on.
    pub fn begin_work(&self) -> Cancel {
        let cancel = Cancel::new();
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = CurrentWork { cancel: cancel.clone(), presses: 0 };
        cancel
    }
}
