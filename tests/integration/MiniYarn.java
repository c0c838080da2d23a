import java.io.File;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.LocalFileSystem;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.hdfs.HdfsConfiguration;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.MiniYARNCluster;
import org.apache.log4j.BasicConfigurator;
import org.apache.log4j.Level;
import org.apache.log4j.Logger;

/**
 * Runs HDFS, a ResourceManager and a NodeManager in the directory args[0], and writes the addresses that a client needs
 * to the file args[1], as a Hadoop configuration.
 */
public class MiniYarn {
    private static final long REGISTRATION_TIMEOUT_MILLISECONDS = 60_000;
    private static final boolean IS_NODE_MANAGER_WEB_ENABLED = false;
    private static final String[] CLIENT_KEYS = {
        YarnConfiguration.RM_ADDRESS, YarnConfiguration.RM_SCHEDULER_ADDRESS, YarnConfiguration.RM_WEBAPP_ADDRESS
    };
    private static final String APPLICATION_SUMMARY_LOGGER =
            "org.apache.hadoop.yarn.server.resourcemanager.RMAppManager$ApplicationSummary";

    public static void main(String[] args) throws Exception {
        BasicConfigurator.configure();
        Logger.getRootLogger().setLevel(Level.WARN);
        Logger.getLogger(APPLICATION_SUMMARY_LOGGER).setLevel(Level.INFO);
        installLocalFileSystem();
        File dataDirectory = new File(args[0]).getAbsoluteFile();
        System.setProperty("test.build.data", dataDirectory.getPath());
        try (MiniDFSCluster hdfs = new MiniDFSCluster.Builder(new HdfsConfiguration(), dataDirectory).build();
                MiniYARNCluster yarn = new MiniYARNCluster("yarn", 1, 1, 1, IS_NODE_MANAGER_WEB_ENABLED)) {
            hdfs.waitActive();
            yarn.init(buildYarnConfiguration(dataDirectory));
            yarn.start();
            if (!yarn.waitForNodeManagersToConnect(REGISTRATION_TIMEOUT_MILLISECONDS)) {
                throw new IllegalStateException("The NodeManager did not register with the ResourceManager");
            }
            writeClientConfiguration(hdfs, yarn, Path.of(args[1]));
            // Standard input ends when the tests do, even if they are killed.
            System.in.transferTo(OutputStream.nullOutputStream());
        }
        System.exit(0);
    }

    /** Hadoop caches one FileSystem per scheme and user, so the NodeManager gets the instance created here. */
    private static void installLocalFileSystem() throws IOException {
        Configuration settings = new Configuration();
        settings.setClassLoader(MiniYarn.class.getClassLoader());
        settings.setClass("fs.file.impl", NioLocalFileSystem.class, FileSystem.class);
        FileSystem.getLocal(settings);
    }

    /** Without its native library, Hadoop starts a chmod process for each file of an archive that it unpacks. */
    public static class NioLocalFileSystem extends LocalFileSystem {
        @Override
        public void setPermission(org.apache.hadoop.fs.Path path, FsPermission permission) throws IOException {
            Files.setAttribute(pathToFile(path).toPath(), "unix:mode", (int) permission.toShort());
        }
    }

    private static Configuration buildYarnConfiguration(File dataDirectory) {
        Configuration settings = new YarnConfiguration();
        settings.set(YarnConfiguration.RM_BIND_HOST, "127.0.0.1");
        settings.set(YarnConfiguration.NM_BIND_HOST, "127.0.0.1");
        settings.set("hadoop.tmp.dir", new File(dataDirectory, "tmp").getPath());
        settings.set(YarnConfiguration.NM_ADMIN_USER_ENV, "JAVA_HOME=" + System.getProperty("java.home"));
        settings.setBoolean(YarnConfiguration.NM_DISK_HEALTH_CHECK_ENABLE, false);
        settings.setBoolean(YarnConfiguration.NM_VMEM_CHECK_ENABLED, false);
        settings.setBoolean(YarnConfiguration.NM_PMEM_CHECK_ENABLED, false);
        // Containers are allocated on heartbeats.
        settings.setInt(YarnConfiguration.RM_NM_HEARTBEAT_INTERVAL_MS, 200);
        settings.setInt(YarnConfiguration.YARN_MINICLUSTER_NM_PMEM_MB, 8192);
        settings.set("yarn.scheduler.capacity.root.queues", "default");
        settings.setInt("yarn.scheduler.capacity.root.default.capacity", 100);
        settings.setInt("yarn.scheduler.capacity.maximum-am-resource-percent", 1);
        return settings;
    }

    private static void writeClientConfiguration(MiniDFSCluster hdfs, MiniYARNCluster yarn, Path file)
            throws Exception {
        Configuration settings = new Configuration(false);
        settings.set("fs.defaultFS", "hdfs://127.0.0.1:" + hdfs.getNameNodePort());
        settings.set("dfs.namenode.http-address", "127.0.0.1:" + hdfs.getNameNode().getHttpAddress().getPort());
        settings.setInt("dfs.replication", 1);
        for (String key : CLIENT_KEYS) {
            settings.set(key, yarn.getConfig().get(key));
        }
        Path staged = Path.of(file + ".tmp");
        try (OutputStream output = Files.newOutputStream(staged)) {
            settings.writeXml(output);
        }
        Files.move(staged, file);
    }
}
