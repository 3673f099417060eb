//! The warnings that a thread sends to `tracing`.

use std::io;
use std::sync::{Arc, Mutex};

use tracing::subscriber::DefaultGuard;

#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<u8>>>);

impl Log {
    /// Takes the calling thread's warnings, until the guard is dropped.
    pub fn subscribe(&self) -> DefaultGuard {
        let (log, format) = (self.clone(), tracing_subscriber::fmt());
        let format = format.with_max_level(tracing::Level::WARN).with_writer(move || log.clone());
        tracing::subscriber::set_default(format.finish())
    }

    /// The same with the events at `info`, and one for the close of each span.
    pub fn subscribe_to_spans(&self) -> DefaultGuard {
        let (log, format) = (self.clone(), tracing_subscriber::fmt().with_ansi(false));
        let format = format.with_span_events(tracing_subscriber::fmt::format::FmtSpan::CLOSE);
        tracing::subscriber::set_default(format.with_writer(move || log.clone()).finish())
    }

    pub fn text(&self) -> String {
        String::from_utf8(self.0.lock().unwrap().clone()).unwrap()
    }
}

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `code`, and also returns its warnings.
pub fn during<T>(code: impl FnOnce() -> T) -> (T, String) {
    let log = Log::default();
    let _guard = log.subscribe();
    (code(), log.text())
}
