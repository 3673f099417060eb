//! The command, and what only separate processes can show.

/// Makes a test of each `fn(&str)` on each fabric, and gives it an address to listen on.
macro_rules! on_each_fabric {
    ($($test:ident),* $(,)?) => {
        mod on_shm {$(
            #[test]
            fn $test() {
                super::$test(&format!("shm://{}-{}", &stringify!($test)[..20], std::process::id()));
            }
        )*}

        mod on_tcp {$(
            #[test]
            fn $test() {
                super::$test("tcp://127.0.0.1:0");
            }
        )*}

        #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
        mod on_verbs {$(
            #[test]
            fn $test() {
                let ip = std::env::var("SPINRPC_TEST_IP").expect("set SPINRPC_TEST_IP, or run scripts/test");
                super::$test(&format!("rdma://{ip}:0"));
            }
        )*}
    };
}

mod crowd;
mod doctor;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod guest;
mod lifecycle;
mod names;
mod operating;
mod process;
mod reflection;

use crate::process::{fails, spinrpc};

#[test]
fn bad_input_gets_an_error_that_names_the_cause() {
    fails(spinrpc("ping nowhere"), "rdma://HOST:PORT");
    fails(spinrpc("ping shm://nobody-is-here"), "nobody is listening");
    fails(spinrpc("bench shm://nobody-is-here --json"), "nobody is listening");
    fails(spinrpc("serve shm://a --cores 4095"), "core 4095 is not in the cpuset");
    fails(spinrpc("bench shm://a --cores 4095"), "core 4095 is not in the cpuset");
    for flag in
        ["--depth 0", "--connections 0", "--seconds 0", "--seconds nan", "--size 1x", "--cores 1-"]
    {
        let output = spinrpc(&format!("bench shm://a {flag}")).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{flag}");
    }
}
