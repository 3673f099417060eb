//! Trials against servers that misbehave as no device in a guest does. They run on `shm`.

use std::path::Path;
use std::time::Duration;
use std::{process, thread};

use spinrpc::{Idle, Readable, Server, Settings, Writable};

use super::outcome::{Status, Verdict};
use super::subject::Subject;
use super::{run_all, run_within};
use crate::doctor::limits::Limits;
use crate::echo::{Echo, EchoServer, Mirror};

/// Loses the last byte of a large payload, and fills no loan.
#[derive(Default)]
struct Faulty(Mirror);

impl Echo for Faulty {
    fn echo<'a>(&self, payload: &'a [u8]) -> &'a [u8] {
        &payload[..payload.len() - usize::from(payload.len() > 100_000)]
    }

    fn add(&self, a: i64, b: i64) -> i64 {
        self.0.add(a, b)
    }

    async fn read(&self, _: Writable) -> Result<(), String> {
        Ok(())
    }

    async fn write(&self, from: Readable) -> Result<Vec<u8>, String> {
        self.0.write(from).await
    }
}

fn subject(address: &str) -> Subject {
    let limits = Limits { memlock_bytes: None, ..Limits::survey(Path::new("/")) };
    Subject::peer(&format!("{address}?idle=sleep").parse().unwrap(), &limits)
}

#[test]
fn wrong_bytes_fail_their_checks_and_hide_no_other() {
    let address = format!("shm://doctor-faulty-{}", process::id());
    let builder = Server::builder().service(|_| EchoServer::new(Faulty::default()));
    let _server =
        builder.settings(Settings::new().idle(Idle::SLEEP)).listen(&address).start().unwrap();

    let checks = run_all(&subject(&address));
    let bad: Vec<_> = checks.iter().filter(|check| check.status != Status::Ok).collect();
    let names: Vec<_> = bad.iter().map(|check| (check.check, check.status)).collect();
    let expected = ["large calls", "bulk read", "crowd"].map(|name| (name, Status::Failed));
    assert_eq!(names, expected, "{checks:#?}");
    assert_eq!(bad[0].message, "262143 bytes arrived in place of 262144");
    assert_eq!(bad[1].message, "1048576 of 1048576 bytes arrived wrong, the first at offset 0");
}

#[test]
fn a_check_that_hangs_or_panics_fails_with_the_cause() {
    let subject = subject("shm://unused");
    let hung = run_within(Duration::from_millis(10), &subject, |_| {
        thread::sleep(Duration::from_secs(60));
        Ok(Verdict::ok(""))
    });
    let panicked = run_within(Duration::from_secs(60), &subject, |_| panic!("on purpose"));
    for (verdict, cause) in
        [(hung, "it did not end in 10ms"), (panicked, "it panicked: on purpose")]
    {
        let check = verdict.of("");
        assert_eq!((check.status, &check.message[..]), (Status::Failed, cause));
    }
}
