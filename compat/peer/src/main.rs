//! A program that uses only the public API, and is built against each release and against this tree.
//!
//! `scripts/test-peers` has one build serve and the other call. The server prints its two addresses
//! on one line, and runs until it is killed. The caller panics or fails at the first wrong answer.

mod bounds;
mod calls;
mod messages;
mod service;
mod values;

use std::process::ExitCode;
use std::thread;

use spinrpc::{Idle, Result, Settings};
use spinrpc_transport::Listener;

const USAGE: &str = "usage: compat-peer serve|call spin|sleep RPC_ADDRESS MESSAGE_ADDRESS";

fn main() -> Result<ExitCode> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", idle @ ("spin" | "sleep"), rpc, messages] => {
            serve(settings(idle), rpc, messages)?
        }
        ["call", idle @ ("spin" | "sleep"), rpc, messages] => {
            calls::check_all(settings(idle), rpc)?;
            messages::check(messages)?;
        }
        _ => {
            eprintln!("{USAGE}");
            return Ok(ExitCode::from(2));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn settings(idle: &str) -> Settings {
    Settings::new().idle(if idle == "spin" { Idle::Spin } else { Idle::SLEEP })
}

fn serve(settings: Settings, rpc_address: &str, message_address: &str) -> Result<()> {
    let server = service::start(settings, rpc_address)?;
    let listener = Listener::bind(message_address)?;
    println!("{} {}", server.addresses()[0], listener.address());
    loop {
        let connection = listener.accept()?;
        thread::spawn(|| messages::answer(connection).expect("the messages are answered"));
    }
}
