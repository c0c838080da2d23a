import java.io.File;
import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.crypto.key.KeyProvider;
import org.apache.hadoop.hdfs.HdfsConfiguration;
import org.apache.hadoop.hdfs.MiniDFSCluster;

/** Runs a NameNode and a DataNode in the folder args[0], and writes its RPC and HTTP ports to the file args[1]. */
public class MiniHdfs {
    public static void main(String[] args) throws Exception {
        Configuration settings = new HdfsConfiguration();
        settings.setBoolean("dfs.namenode.acls.enabled", true);
        settings.setInt("dfs.replication", 1);
        // Lets a test spread a small file over many blocks.
        settings.setLong("dfs.namenode.fs-limits.min-block-size", 0);
        // For encryption zones. Clients get this URI from the NameNode.
        settings.set("hadoop.security.key.provider.path", "jceks://file" + new File("keys.jceks").getAbsolutePath());

        try (MiniDFSCluster cluster = new MiniDFSCluster.Builder(settings, new File(args[0])).numDataNodes(1).build()) {
            cluster.waitActive();
            KeyProvider keys = cluster.getNamesystem().getProvider();
            keys.createKey("zone-key", new KeyProvider.Options(settings));
            keys.flush();
            String ports = cluster.getNameNodePort() + " " + cluster.getNameNode().getHttpAddress().getPort();
            Path staged = Files.writeString(Path.of(args[1] + ".tmp"), ports);
            Files.move(staged, Path.of(args[1]));
            // Standard input ends when the tests do, even if they are killed.
            System.in.transferTo(OutputStream.nullOutputStream());
        }
        System.exit(0);
    }
}
