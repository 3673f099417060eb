//! Host names with several addresses, through the system's resolver and real sockets.

use std::process::Command;

use crate::process::{BINARY, Running, fails, succeeds};

/// `store` has one address twice, and one that the host does not have.
const HOSTS: &str = "::1 store\n127.0.0.2 store\n127.0.0.2 store\n127.0.0.3 store\n192.0.2.1 store";

/// Starts a server with a network and a hosts file of its own, and returns its first address.
fn serve_in_isolation(address: &str) -> (Running, String) {
    let script = format!(
        "ip link set lo up && mount -t tmpfs none /dev/shm && cd /dev/shm &&
         echo '{HOSTS}' >hosts && echo 'hosts: files' >nsswitch.conf &&
         mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf &&
         exec '{BINARY}' serve --idle sleep '{address}'"
    );
    let mut command = Command::new("unshare");
    command.args(["-rmn", "sh", "-c", &script]).env("RESOLV_MULTI", "on");
    Running::serve(command)
}

/// Runs the command in the network of a server from [`serve_in_isolation`].
fn beside(server: &Running, arguments: &str) -> Command {
    let mut command = Command::new("nsenter");
    command.args(["--user", "--mount", "--net", "--preserve-credentials"]);
    command.args(["--target", &server.pid().to_string(), BINARY]);
    command.args(arguments.split(' ')).env("RESOLV_MULTI", "on");
    command
}

#[test]
fn a_server_on_a_name_answers_at_all_of_its_addresses() {
    for asked in ["tcp://store:7001", "tcp://store:0"] {
        let (server, address) = serve_in_isolation(asked);
        let (_, port) = address.rsplit_once(':').unwrap();
        for host in ["[::1]", "127.0.0.2", "127.0.0.3", "store"] {
            succeeds(beside(&server, &format!("ping tcp://{host}:{port}")));
        }
        fails(beside(&server, &format!("serve tcp://store:{port}")), "stop the other listener");
    }
}

#[test]
fn a_server_on_a_name_fails_if_any_of_its_addresses_is_in_use() {
    for taken in ["[::1]:7001", "127.0.0.2:7001", "127.0.0.3:7001"] {
        let (server, _) = serve_in_isolation(&format!("tcp://{taken}"));
        fails(beside(&server, "serve tcp://store:7001"), &format!("at {taken}: binding"));
    }
}

#[test]
fn the_ipv6_wildcard_takes_no_ipv4_clients() {
    let (server, _) = serve_in_isolation("tcp://[::]:7001");
    succeeds(beside(&server, "ping tcp://[::1]:7001"));
    fails(beside(&server, "ping tcp://127.0.0.1:7001"), "nobody is listening");
}
