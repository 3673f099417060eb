//! A pool whose members follow a host name, through the system's resolver.

use std::process::Command;
use std::{env, fs};

use spinrpc::ErrorKind::*;
use spinrpc::{Pool, Server};

use crate::support::probe::ProbeClient;
use crate::support::{Net, fails, millis};

const HOSTS: &str = "/dev/shm/hosts";

#[test]
fn members_follow_a_name() {
    let script = format!(
        "ip link set lo up && mount -t tmpfs none /dev/shm && : >{HOSTS} && echo 'hosts: files' >/dev/shm/nsswitch.conf &&
         mount --bind {HOSTS} /etc/hosts && mount --bind /dev/shm/nsswitch.conf /etc/nsswitch.conf &&
         exec \"$0\" --ignored --exact names::with_a_hosts_file_of_its_own"
    );
    let mut command = Command::new("unshare");
    let output = command
        .args(["-rmn", "sh", "-c", &script])
        .arg(env::current_exe().unwrap())
        .env("RESOLV_MULTI", "on")
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}

#[test]
#[ignore = "`members_follow_a_name` runs it"]
fn with_a_hosts_file_of_its_own() {
    Net::tcp().asleep().run(|net| {
        let address = |host: u8| format!("tcp://127.0.0.{host}:7001?timeout=20s");
        let servers = [2, 3]
            .map(|host| net.serve_at(Server::builder(), &format!("tcp://127.0.0.{host}:7001")));
        let (name, pool) = ("tcp://store:7001?timeout=20s", Pool::new([""; 0]).unwrap());
        let until_members = |expected: &[String]| {
            net.until(|| pool.members().iter().map(|member| member.target()).eq(expected))
        };
        fails(pool.follow(address(2), millis(10)), InvalidAddress, "no host name");
        assert!(pool.follow(name, millis(10)).unwrap() && !pool.follow(name, millis(10)).unwrap());
        fails(pool.ready().wait(), Unreachable, "cannot look up `store`");
        until_members(&[name.into()]);

        let probe = ProbeClient::new(pool.clone());
        let early = probe.record(1, vec![]).key("a").start();
        fs::write(HOSTS, "::1 store\n127.0.0.2 store\n").unwrap();
        early.wait().unwrap();
        fs::write(HOSTS, "127.0.0.3 store\n127.0.0.2 store\n").unwrap();
        until_members(&[address(2), address(3)]);
        probe
            .record(2, vec![])
            .broadcast()
            .into_iter()
            .for_each(|(_, call)| _ = call.wait().unwrap());
        assert_eq!(
            pool.members().iter().map(|member| member.attempts()).collect::<Vec<_>>(),
            [2, 1]
        );

        fs::write(HOSTS, "127.0.0.3 store\n").unwrap();
        until_members(&[address(3)]);
        net.until(|| servers[0].stats().connections == 0);
        fs::write(HOSTS, "").unwrap();
        net.idle(millis(100));
        probe.record(3, vec![]).wait().unwrap();
        assert_eq!(
            servers.each_ref().map(|server| server.tally.ran.lock().unwrap().clone()),
            [[1, 2], [2, 3]]
        );
        assert!(pool.remove(name).unwrap() && pool.members().is_empty());
    });
}
