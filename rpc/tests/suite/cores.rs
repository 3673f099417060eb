//! Which cores workers and blocking jobs run on. These tests need two cores.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::os::unix::process::ExitStatusExt;
use std::pin::Pin;
use std::process::Command;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::{env, io, thread};

use core_affinity::CoreId;
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions, setrlimit, waitpid};
use spinrpc::ErrorKind::*;
use spinrpc::testing::block_on;
use spinrpc::{Connection, Idle, Server, ServerBuilder, Settings, WorkerInfo, spawn_blocking};

use crate::support::{Net, fails, millis, poll_once};

#[spinrpc::service]
trait Place {
    /// The core that the worker reports, and the cores that it may run on.
    fn of_worker(&self) -> (Option<usize>, Vec<usize>);
    async fn of_job(&self) -> Vec<usize>;
    /// The cores of the servers that the handler, a thread of the handler's and a job start.
    async fn of_nested_servers(&self) -> [Vec<usize>; 3];
    async fn job_panics(&self) -> bool;
}

impl Place for WorkerInfo {
    fn of_worker(&self) -> (Option<usize>, Vec<usize>) {
        (self.core(), own_cores())
    }

    async fn of_job(&self) -> Vec<usize> {
        // The job outlasts a sleeping worker's polling, so its end must wake that worker.
        let job = || {
            thread::sleep(millis(20));
            own_cores()
        };
        spawn_blocking(job).await.unwrap()
    }

    async fn of_nested_servers(&self) -> [Vec<usize>; 3] {
        let nested = || {
            let (report, cores) = mpsc::channel();
            let builder = sleeping().on_start(move |_| report.send(own_cores()).unwrap());
            let _server = builder.workers(2).start().unwrap();
            cores.recv().unwrap()
        };
        [nested(), thread::spawn(nested).join().unwrap(), spawn_blocking(nested).await.unwrap()]
    }

    async fn job_panics(&self) -> bool {
        spawn_blocking(|| panic!("the disk is on fire")).await.is_err()
    }
}

fn own_cores() -> Vec<usize> {
    core_affinity::get_core_ids().unwrap().iter().map(|core| core.id).collect()
}

fn spinning() -> ServerBuilder {
    Server::builder().service(PlaceServer::new).listen(Net::shm().address())
}

fn sleeping() -> ServerBuilder {
    spinning().settings(Settings::new().idle(Idle::SLEEP))
}

fn client(server: &Server) -> PlaceClient {
    PlaceClient::connect(format!("{}?idle=sleep", server.addresses()[0])).unwrap()
}

fn place(server: &Server) -> (Option<usize>, Vec<usize>) {
    client(server).of_worker().wait().unwrap()
}

fn pinned_to(core: usize) -> (Option<usize>, Vec<usize>) {
    (Some(core), vec![core])
}

const IS_ISOLATED: &str = "SPINRPC_TEST_IS_ISOLATED";

/// A command that runs the calling test again, alone on two cores and in a network namespace of its
/// own. No other worker is pinned in that process, and no other claim is seen there.
fn isolated_command() -> Command {
    let [.., low, high] = own_cores()[..] else { panic!("this test needs two cores") };
    let mut command = Command::new("timeout");
    command.args(["120", "unshare", "--map-root-user", "--net", "taskset", "-c"]);
    command.arg(format!("{low},{high}")).arg(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact"]).env(IS_ISOLATED, "1");
    command
}

/// Runs `test` under [`isolated_command`], and gives it the lower core and the higher one.
fn isolated(test: fn(usize, usize)) {
    if env::var_os(IS_ISOLATED).is_some() {
        return test(own_cores()[0], own_cores()[1]);
    }
    let output = isolated_command().output().unwrap();
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}");
}

/// Runs `code`, and also returns what it logged.
fn logged<T>(code: impl FnOnce() -> T) -> (T, String) {
    let (reader, writer) = io::pipe().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(Mutex::new(writer)).finish();
    let output = tracing::subscriber::with_default(subscriber, code);
    (output, io::read_to_string(reader).unwrap())
}

#[test]
fn default_spinning_workers_take_free_cores_and_warn_when_none_is() {
    isolated(|low, high| {
        let ([first, second], log) = logged(|| [(); 2].map(|()| spinning().start().unwrap()));
        assert_eq!([place(&first), place(&second)], [pinned_to(high), pinned_to(low)]);
        assert_eq!(log, "");

        let (third, log) = logged(|| spinning().start().unwrap());
        assert_eq!(place(&third), (Some(high), vec![low, high]));
        assert!(log.contains("WARN") && log.contains("idle=sleep"), "{log}");
        fails(spinning().workers(3).start(), InvalidSettings, "use fewer");
    });
}

#[test]
fn a_core_is_free_once_its_server_has_stopped_or_failed_to_start() {
    isolated(|_, high| {
        let taken = sleeping().start().unwrap();
        for _ in 0..10 {
            fails(spinning().listen(&taken.addresses()[0]).start(), AddressInUse, "");
            assert_eq!(place(&spinning().start().unwrap()), pinned_to(high));
        }
    });
}

/// Other processes, of any version, know a claim only by this name.
#[test]
fn a_claim_is_an_abstract_socket_name_that_other_processes_see() {
    isolated(|low, high| {
        let claim = |core| {
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(format!(
                "spinrpc-core/{core}"
            ))?)
        };
        let _theirs = claim(high).unwrap();
        let server = spinning().start().unwrap();
        assert_eq!(place(&server), pinned_to(low));
        assert_eq!(claim(low).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    });
}

#[test]
fn default_workers_avoid_named_cores() {
    isolated(|low, high| {
        let [first, second] = [(); 2].map(|()| sleeping().cores([high]).start().unwrap());
        assert_eq!(place(&second), pinned_to(high));
        drop(first);
        assert_eq!(place(&spinning().start().unwrap()), pinned_to(low));
        drop(second);

        let server = sleeping().start().unwrap();
        let shared = Connection::builder().core(high).lazy(&server.addresses()[0]);
        shared.ready().wait().unwrap();
        assert_eq!(place(&spinning().start().unwrap()), pinned_to(low));
    });
}

#[test]
fn sleeping_and_unpinned_workers_are_not_pinned_and_claim_nothing() {
    isolated(|low, high| {
        let by_address = spinning().listen(format!("{}?idle=sleep", Net::shm().address()));
        let sleepers = [sleeping(), by_address].map(|builder| builder.start().unwrap());
        for server in &sleepers {
            assert_eq!(place(server), (Some(high), vec![low, high]));
        }
        let unpinned = spinning().unpinned().workers(3).start().unwrap();
        assert_eq!(place(&unpinned), (None, vec![low, high]));
        assert_eq!(place(&spinning().start().unwrap()), pinned_to(high));
    });
}

#[test]
fn unpinned_workers_cannot_have_cores() {
    fails(spinning().unpinned().cores([0]).start(), InvalidSettings, "`unpinned` and `cores`");
    fails(spinning().unpinned().workers(usize::MAX).start(), InvalidSettings, "65,535 workers");
}

#[test]
fn a_server_started_under_a_workers_pin_sees_the_whole_cpuset() {
    isolated(|low, high| {
        let server = spinning().start().unwrap();
        assert_eq!(client(&server).of_nested_servers().wait().unwrap(), [[low, high]; 3]);
    });
}

#[test]
fn servers_of_a_thread_that_the_user_pinned_stay_on_its_core() {
    isolated(|low, _| {
        let user = thread::spawn(move || {
            assert!(core_affinity::set_for_current(CoreId { id: low }));
            let servers = [spinning(), spinning(), sleeping()].map(|it| it.start().unwrap());
            servers.iter().for_each(|server| assert_eq!(place(server), pinned_to(low)));
            fails(spinning().workers(2).start(), InvalidSettings, "use fewer");
        });
        user.join().unwrap();
    });
}

#[test]
fn blocking_jobs_keep_off_the_cores_of_workers_as_those_come_and_go() {
    isolated(|low, high| {
        let ((ask, asked), (answer, answers)) = (mpsc::channel(), mpsc::channel());
        spawn_blocking(move || asked.iter().try_for_each(|()| answer.send(own_cores())));
        let running_job = || ask.send(()).map(|()| answers.recv().unwrap()).unwrap();
        assert_eq!(running_job(), [low, high]);

        let first = spinning().start().unwrap();
        assert_eq!(running_job(), [low]);
        assert_eq!(client(&first).of_job().wait().unwrap(), [low]);
        let _second = spinning().start().unwrap();
        assert_eq!(running_job(), [low, high]);
        drop(first);
        assert_eq!(running_job(), [high]);
    });
}

#[test]
fn a_blocking_job_wakes_a_sleeping_worker_or_any_executor() {
    let server = sleeping().start().unwrap();
    client(&server).of_job().wait().unwrap();

    let job = spawn_blocking(|| 7);
    assert_eq!(thread::spawn(|| futures::executor::block_on(job)).join().unwrap().unwrap(), 7);
}

#[test]
fn blocking_jobs_run_side_by_side_though_their_handles_are_dropped() {
    let barrier = Arc::new(Barrier::new(20));
    for barrier in vec![barrier.clone(); 19] {
        spawn_blocking(move || barrier.wait());
    }
    block_on(spawn_blocking(move || barrier.wait())).unwrap();
}

#[test]
fn a_panic_in_a_job_its_waker_or_its_output_harms_no_other_job() {
    struct Bomb(mpsc::Sender<()>);
    impl Wake for Bomb {
        fn wake(self: Arc<Self>) {}
    }
    impl Drop for Bomb {
        fn drop(&mut self) {
            self.0.send(()).unwrap();
            panic!("the bomb went off");
        }
    }
    fails(block_on(spawn_blocking(|| panic!("no disk"))), Panicked, "no disk");

    let ((release, held), (report, explosions)) = (mpsc::channel(), mpsc::channel());
    let output = Bomb(report.clone());
    drop(spawn_blocking(move || held.recv().map(|()| output)));
    release.send(()).unwrap();
    explosions.recv().unwrap();

    let (release, held) = mpsc::channel();
    let mut job = spawn_blocking(move || held.recv().unwrap());
    let waker = Waker::from(Arc::new(Bomb(report)));
    assert!(Pin::new(&mut job).poll(&mut Context::from_waker(&waker)).is_pending());
    drop(waker);
    release.send(5).unwrap();
    explosions.recv().unwrap();
    assert_eq!(poll_once(&mut job).unwrap().unwrap(), 5);
    assert_eq!(block_on(spawn_blocking(|| 6)).unwrap(), 6);
}

#[test]
fn a_worker_that_aborts_on_a_panic_does_so_for_a_job_that_it_awaits() {
    let aborts = env::var_os(IS_ISOLATED).is_some();
    if aborts {
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    }
    let server = sleeping().abort_on_panic(aborts).start().unwrap();
    assert!(client(&server).job_panics().wait().unwrap());
    if !aborts {
        let output = isolated_command().output().unwrap();
        assert_eq!(output.status.signal(), Some(Signal::ABORT.as_raw()), "{output:?}");
    }
}

#[test]
#[allow(unsafe_code)]
fn a_forked_child_has_its_own_pool_and_keeps_no_claim() {
    unsafe extern "C" {
        fn fork() -> i32;
        safe fn _exit(status: i32) -> !;
    }
    isolated(|low, high| {
        let (server, (_release, held)) = (spinning().start().unwrap(), mpsc::channel::<()>());
        let mut inherited = spawn_blocking(move || held.recv());
        block_on(spawn_blocking(|| ())).unwrap();
        let (mut parent_is_done, mut tell_child) = io::pipe().unwrap();
        // SAFETY: the child uses only spinrpc and the allocator, which work there, and ends in `_exit`.
        let child = unsafe { fork() };
        if child == 0 {
            drop(tell_child);
            let refusal = poll_once(&mut inherited).and_then(Result::err);
            let is_right = refusal.is_some_and(|error| error.to_string().contains("fork"))
                && block_on(spawn_blocking(own_cores)).is_ok_and(|cores| cores == [low, high]);
            let _ = parent_is_done.read(&mut [0]);
            _exit(i32::from(!is_right));
        }
        drop(server);
        assert_eq!(place(&spinning().start().unwrap()), pinned_to(high));
        tell_child.write_all(&[0]).unwrap();
        let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
    });
}
